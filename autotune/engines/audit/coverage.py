"""What a set of tables leaves untuned: ranges of M with no suitable row, and layers with no table."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from autotune.engines.audit.findings import Finding, fault, warning
from autotune.engines.formats import ANY_GPU, FORMATS, USUAL_BLOCK, TableName, reaches

_WIDEST_RATIO = 4
_SMALLEST_M = 16  # up to here, every M fills one tile of the smallest useful height
_LARGEST_M = 4096  # the engines' own tuners stop here: the best tile has settled


def check_gaps(rows: Mapping[int, object], name: TableName) -> Iterator[Finding]:
    if not rows:
        yield fault("gap", "it has no rows, so the engine uses its default for every M")
    default = name.format.default_row(name.block)
    for key, (m_min, m_max) in reaches(list(rows)).items():
        if rows[key] == default:
            continue  # no worse than having no table, and the way to mark a range as untuned
        tuned = min(max(key, _SMALLEST_M), _LARGEST_M)
        too_small = (tuned - 1) // _WIDEST_RATIO
        too_large = tuned * _WIDEST_RATIO + 1
        if max(m_min, _SMALLEST_M) <= too_small:
            yield _gap(f"from {m_min} to {too_small}", key)
        if too_large <= min(m_max or _LARGEST_M, _LARGEST_M):
            yield _gap(f"from {too_large} {f'to {m_max}' if m_max else 'up'}", key)


def _gap(span: str, key: int) -> Finding:
    return fault("gap", f"M {span} also runs this row, tuned for a far different size: add rows there", key)


def missing_tables(
    present: Collection[TableName], engine: str, layers: Mapping[tuple[int, int], str], recipe: str | None
) -> Iterator[tuple[TableName, Finding]]:
    """`layers` names each (N, K). Each needs a table for every GPU and format among those `present`.

    With a `recipe`, which must be one that the engine has tables for, only its format counts.
    """
    kinds = dict.fromkeys((name.format, name.gpu, name.block) for name in present)
    if recipe or not kinds:
        gpus = [gpu for _, gpu, _ in kinds] or [ANY_GPU]
        kinds = dict.fromkeys((FORMATS[engine, recipe or "blockwise"], gpu, USUAL_BLOCK) for gpu in gpus)
    for format, gpu, block in kinds:
        for (n, k), layer in layers.items():
            if (name := TableName(format, n, k, gpu, block)) in present:
                continue
            if format.blockwise:
                yield name, fault("missing", f"there is no such table, so {layer} gets the untuned default")
            else:
                # Channelwise tables are only made for the shapes on which Triton beats CUTLASS.
                yield name, warning("missing", f"there is no such table, so {layer} runs on CUTLASS")
