"""What differs between Triton's releases, told from the version alone. It loads neither torch nor Triton."""

from __future__ import annotations

import re

# Add a release once `tests/launches/test_replay.py` passes on it with the release listed here.
_KNOWN_LAUNCHERS = frozenset({(3, 6), (3, 7), (3, 8), (3, 9)})


def minor_release(triton_version: str) -> tuple[int, int]:
    """`(3, 8)` for "3.8.1+git1a2b3c", and `(0, 0)` for text that is no version."""
    found = re.match(r"([0-9]+)\.([0-9]+)", triton_version)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def has_cheap_launch(triton_version: str) -> bool:
    """Whether the launch cache calls this release's C launcher directly, with tensor maps that it has kept.

    On any other release each kernel goes through Triton's ordinary launch, which costs the host more.
    """
    return minor_release(triton_version) in _KNOWN_LAUNCHERS
