"""Which way a stored time was taken. Times from different methods cannot be compared.

The method is the end of a stored kernel hash, so every format carries it, and a change of method makes
winners stale and measurements unusable just as a change of kernel does.
"""

from __future__ import annotations

import re

BACK_TO_BACK = 1
"""Each call followed a copy of itself, with which a dependent launch overlaps. Its hashes have no suffix."""

IN_CONTEXT = 2
"""Each call follows the kernel that precedes it in a model."""

CURRENT = IN_CONTEXT


def stamp(source_hash: str) -> str:
    """The hash to store with a time that is taken now. A baseline has an empty one."""
    return f"{source_hash}-t{CURRENT}" if source_hash else ""


def method_of(kernel_hash: str) -> int:
    found = re.search(r"-t([0-9]{1,4})\Z", kernel_hash)
    return int(found[1]) if found else BACK_TO_BACK
