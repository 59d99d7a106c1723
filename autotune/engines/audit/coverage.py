"""What a set of tables leaves untuned: ranges of M with no suitable row, and layers with no table."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from autotune.engines.audit.findings import Finding, fault, warning
from autotune.engines.audit.names import device_named
from autotune.engines.defaults import default_row
from autotune.engines.formats import ANY_GPU, USUAL_BLOCK, Format, TableName, reaches
from autotune_kernels.device import SHORT_NAMES

_WIDEST_RATIO = 4
_SMALLEST_M = 16  # up to here, every M fills one tile of the smallest useful height
_LARGEST_M = 4096  # the engines' own tuners stop here: the best tile has settled
_FINEST_BLOCK = 32

Layers = Mapping[tuple[int, int], str]
"""The name of each layer, by the sizes in the name of its table."""


def check_gaps(rows: Mapping[int, object], name: TableName) -> Iterator[Finding]:
    if not rows:
        yield fault("gap", "it has no rows, so the engine uses its default for every M")
    device = device_named(name.gpu) or SHORT_NAMES["h100"]
    for key, (m_min, m_max) in reaches(list(rows)).items():
        ends = m_min, m_max or max(m_min, _LARGEST_M)
        if name.passes_over(rows[key]) or all(rows[key] == default_row(name, m, device) for m in ends):
            continue  # no worse than having no table, and the way to mark a range as untuned
        tuned = min(max(key, _SMALLEST_M), _LARGEST_M)
        too_small = (tuned - 1) // _WIDEST_RATIO
        too_large = tuned * _WIDEST_RATIO + 1
        if max(m_min, _SMALLEST_M) <= too_small:
            yield _gap(f"from {m_min} to {too_small}", key, name)
        if too_large <= min(m_max or _LARGEST_M, _LARGEST_M):
            yield _gap(f"from {too_large} {f'to {m_max}' if m_max else 'up'}", key, name)


def _gap(span: str, key: int, name: TableName) -> Finding:
    # An expert's tile follows the tokens that it gets, which may be few at both values of M.
    level = warning if name.format.moe else fault
    return level("gap", f"M {span} also runs this row, tuned for a far different size: add rows there", key)


def missing_tables(
    present: Collection[TableName], layers: Layers, usual: Format, *, only_usual: bool
) -> Iterator[tuple[TableName, Finding]]:
    """Each layer needs a table for every GPU among those `present`, in each format that they have for it.

    The format is the `usual` one if they have none for this kind of layer, or with `only_usual`.
    """
    kinds = dict.fromkeys((n.format, n.gpu, n.block) for n in present if n.format.moe == usual.moe)
    if only_usual or not kinds:
        gpus = [name.gpu for name in present] or [ANY_GPU]
        kinds = dict.fromkeys((usual, gpu, USUAL_BLOCK) for gpu in gpus)
    files = set(map(str, present))
    for format, gpu, block in kinds:
        for sizes, layer in layers.items():
            name = _as_read(TableName(format, sizes, gpu, block))
            if not files.isdisjoint(map(str, _alternatives(name))):
                continue
            if format.takes_whole_row:
                yield name, fault("missing", f"there is no such table, so {layer} gets the untuned default")
            else:
                # Channelwise tables are only made for the shapes on which Triton beats CUTLASS.
                yield name, warning("missing", f"there is no such table, so {layer} runs on CUTLASS")


def _as_read(name: TableName) -> TableName:
    """Where tensor parallelism cuts the experts' blocks, vLLM spreads their scales over smaller ones."""
    format, side = name.format, math.gcd(*name.block, name.sizes[1])
    refines = format.moe and (format.engine, format.recipe) == ("vllm", "blockwise")
    return replace(name, block=(side, side)) if refines and _FINEST_BLOCK <= side < min(name.block) else name


def _alternatives(name: TableName) -> Iterator[TableName]:
    yield name
    if name.format.moe and name.format.engine == "sglang":  # it may run a shared expert as a routed one
        yield replace(name, sizes=(name.sizes[0] + 1, name.sizes[1]))
