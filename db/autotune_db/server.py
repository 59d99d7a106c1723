"""The address of a PostgreSQL database, read from a URL. Standard library only.

libpq's parser quotes a malformed URL in its errors, and takes the tail of a password with an `@` in it for
the host. So the URL is taken apart here, no message repeats any of it, and libpq gets only the parts.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

from autotune_db.records import StorageError

SCHEME = re.compile(r"postgres(?:ql)?(?:\+psycopg2?)?://", re.IGNORECASE)

_SECRETS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
_HOST = re.compile(r"(?:\[([0-9A-Za-z:.%]+)\]|([\w.%-]*))(?::([0-9]{0,5}))?")
# NUL would cut libpq's settings short, and a surrogate stands for a byte that is not UTF-8.
_UNSENDABLE = re.compile(r"[\x00\ud800-\udfff]")


class Server:
    """Prints without its password. Not a dataclass, whose `asdict` would show it."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self._settings = dict(settings)

    def settings(self) -> dict[str, str]:
        """libpq's keywords, the password among them: for the driver alone."""
        return dict(self._settings)

    def __str__(self) -> str:
        user, hosts, ports, name = (self._settings.get(key, "") for key in ("user", "host", "port", "dbname"))
        numbers = ports.split(",")
        places = [
            (f"[{host}]" if ":" in host else quote(host, safe="")) + (f":{port}" if port else "")
            for index, host in enumerate(hosts.split(","))
            for port in [numbers[index % len(numbers)]]
        ]
        return f"postgresql://{quote(user, safe='')}{'@' if user else ''}{','.join(places)}/{quote(name)}"

    def __repr__(self) -> str:
        return f"<Server {self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Server) and self._settings == other._settings

    def __hash__(self) -> int:
        return hash(str(self))


def parse_server(url: str) -> Server:
    """Refuses a URL that can be read in two ways, since one of them would print part of the password."""
    address, _, query = SCHEME.sub("", url.strip(), count=1).partition("?")
    authority, _, name = address.partition("/")
    login, _, hosts = authority.rpartition("@")
    user, _, password = login.partition(":")
    if re.search("[@=]", name):
        raise malformed("the database's name has an @ or = in it")
    if re.search("[:=]", _decode(user)):
        raise malformed("the user's name has a : or = in it")
    parts = {"user": user, "password": password, "dbname": name} | _hosts(hosts)
    settings = {key: _decode(value) for key, value in parts.items() if value} | _options(query)
    if any(_UNSENDABLE.search(text) for setting in settings.items() for text in setting):
        raise malformed("it has a NUL, or bytes that are not UTF-8")
    return Server(settings)


def malformed(fault: str) -> StorageError:
    return StorageError(
        f"the PostgreSQL URL is not valid: {fault}. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "and percent-encode any of / ? & @ % in the password"
    )


def _hosts(text: str) -> dict[str, str]:
    hosts, ports = [], []
    for place in text.split(","):
        found = _HOST.fullmatch(place)
        if found is None or (found[3] and not 0 < int(found[3]) < 2**16):
            raise malformed("its host or port cannot be read")
        hosts.append(found[1] or found[2])
        ports.append(found[3] or "")
    return {"host": ",".join(hosts), "port": ",".join(ports) if any(ports) else ""}


def _options(query: str) -> dict[str, str]:
    options = {}
    for option in filter(None, query.split("&")):
        key, equals, value = option.partition("=")
        if not equals or not re.fullmatch("[a-z_0-9]+", key):
            raise malformed("an option after the ? is not name=value")
        # libpq and the server quote a value that they do not understand.
        strays = {"user": "[?=]", "options": "(?i)[?@]|password"}.get(key, "[?=@]")
        if key not in _SECRETS and re.search(strays, value):
            raise malformed("an option's value has a stray ?, = or @")
        options[key] = _decode(value)
    return options


def _decode(text: str) -> str:
    return unquote(text, errors="surrogateescape")
