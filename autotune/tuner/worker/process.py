"""An object in a subprocess, which is replaced when it dies or hangs.

This is a plain subprocess because `multiprocessing` would import the user's main script again.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from typing import IO, Any, Literal

from autotune._errors import AutotuneError
from autotune.tuner.backends.base import BackendLost

_START_TIMEOUT_S = 300  # torch can take minutes to import from a network file system


class WorkerLost(Exception):
    """The call ended the subprocess. The next call starts another."""

    def __init__(self, status: Literal["crashed", "timeout"], detail: str) -> None:
        super().__init__(detail)
        self.status: Literal["crashed", "timeout"] = status


class Worker:
    """`factory` is `module:Class`, by name so that only the subprocess imports it.

    Calls take turns. The next in line is sent ahead, so that the subprocess does not idle between them.
    """

    def __init__(
        self, factory: str, *args: object, env: Mapping[str, str] | None = None, niceness: int = 0
    ) -> None:
        self._command, self.args = [sys.executable, "-P", "-m", __name__, factory, str(niceness)], args
        self._env = {**(env or {}), "PYTHONPATH": os.pathsep.join(entry or "." for entry in sys.path)}
        self._turn, self._next_in_line, self._sending = (threading.Lock() for _ in range(3))
        self._closed = self._is_made = False
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection
        self._log: IO[bytes]

    def call(self, method: str, *args: object, timeout_s: float) -> Any:
        """Any exception ends the subprocess, because a CUDA fault spoils the whole of it."""
        with contextlib.ExitStack() as turn:
            with self._next_in_line:
                if self._is_made:
                    self._send((method, args))
                turn.enter_context(self._turn)
                if not self._is_made:  # the call before may have ended the subprocess
                    self._start()
                    self._send((method, args))
            return self._receive(timeout_s)

    def import_ahead(self) -> None:
        """Has the subprocess import the factory's module now. `args` may change until the first call."""
        with self._turn:
            self._spawn()

    def stop(self) -> None:
        """Begins to close, without waiting for the subprocess to go."""
        self._closed = True
        self._kill()

    def close(self) -> None:
        self.stop()  # which also ends a call in progress, and so frees its turn
        with self._turn:
            self._reap()

    def _start(self) -> None:
        self._spawn()
        self._send(self.args)
        try:
            self._receive(_START_TIMEOUT_S)
        except WorkerLost as lost:
            raise BackendLost(f"a worker process could not start: {lost}") from None
        self._is_made = True

    def _spawn(self) -> None:
        if self._closed:
            raise AutotuneError("the run was stopped")
        if self._process is not None and self._process.poll() is None:
            return
        self._reap()  # it may have been killed while it waited for its first call
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the subprocess
        with theirs:
            self._process = subprocess.Popen(
                [*self._command, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | self._env,
                start_new_session=True,  # Ctrl-C is ours to handle, and the group takes its compilers with it
            )
        if self._closed:
            self._kill()

    def _send(self, request: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # `_receive` finds out that it has died
            self._connection.send(request)

    def _receive(self, timeout_s: float) -> Any:
        try:
            if self._connection.poll(timeout_s):
                worked, answer = self._connection.recv()
                if worked:
                    return answer
                lost = WorkerLost("crashed", answer)
            else:
                lost = WorkerLost("timeout", f"no answer in {timeout_s:g} s")
        except (EOFError, OSError):
            self._log.seek(0)
            last_words = self._log.read()[-300:].decode(errors="replace").strip()
            lost = WorkerLost("crashed", f"the process died. {last_words}".strip())
        self._reap()
        if self._closed:
            raise AutotuneError("the run was stopped")
        raise lost

    def _kill(self) -> None:
        if process := self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _reap(self) -> None:
        self._kill()
        process, self._process, self._is_made = self._process, None, False
        if process:
            process.communicate()
            with self._sending:
                self._connection.close()
            self._log.close()


def describe(error: BaseException) -> str:
    """An error in a line. Triton's come as a chain, with the cause last and below a listing of source."""
    while error.__cause__:
        error = error.__cause__
    return " ".join("".join(traceback.format_exception_only(error)).split())[:400]


def _serve(connection: Connection, factory: str) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        make = resolve_name(factory)
        served = make(*connection.recv())
        connection.send((True, None))
        while True:
            method, args = connection.recv()
            connection.send((True, getattr(served, method)(*args)))
    except Exception as error:
        connection.send((False, describe(error)))
        threading.Event().wait()  # the parent reads this and then ends the process


def _die_with_parent() -> None:
    # The parent never writes to this pipe, so the read returns only once the parent is gone.
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    os.nice(int(sys.argv[2]))
    _serve(Connection(int(sys.argv[3])), sys.argv[1])
