"""Amounts of memory, in the binary units that `nvidia-smi` and torch use."""


def memory_size(count: int) -> str:
    unit, shift = ("GiB", 30) if count >> 30 else ("MiB", 20) if count >> 20 else ("KiB", 10)
    return f"{count / (1 << shift):.2f} {unit}"
