"""Shapes from the log of vLLM or SGLang, which warn with the path of each tuned table that they lack."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from autotune._errors import InputError
from autotune.models.experts import merge_experts
from autotune.models.rows import collect, from_pair
from autotune.models.shape import ExpertsShape, Workload, check_experts, join_names, left_out

_MISSING = "Config file not found"
_FOUND = re.compile("Using configuration from|Using MoE kernel config from")
# As each engine prints its arguments when it starts.
_MODEL = r"""(?:config:\s+model=|'model':\s+|\bmodel_path(?:=|':\s+))'(?P<model>[^']{1,1000})'"""
_EVENT = re.compile(rf"{_MODEL}|{_MISSING}")
_TABLE = re.compile(
    r"(?<![\w,])(?:N=(?P<n>\d+),K=(?P<k>\d+)|E=(?P<experts>\d{1,9}),N=(?P<width>\d{1,9})),"
    r"device_name=(?P<gpu>[^,/]{1,100}?)(?:,(?:dtype=)?(?P<format>[^./]{1,100}?))?(?P<down>_down)?\.json"
)
_SGLANG_FOLDER = re.compile(r"triton_[\w+]+/E=")
_BLOCKWISE = "fp8_w8a8,block_shape=[128,128]"
_MOST_SHARED = 4  # shared experts that SGLang may run as routed ones


class _Missing(NamedTuple):
    table: re.Match[str]
    model: str | None  # the last that the log named before it

    @property
    def recipe(self) -> str | None:
        format = self.table["format"]
        if format == _BLOCKWISE:
            return "blockwise"
        rowwise = (
            "fp8_w8a8,per_channel_quant=True" if _SGLANG_FOLDER.search(self.table.string) else "fp8_w8a8"
        )
        return "rowwise" if self.table["experts"] and format == rowwise else None


def is_engine_log(text: str) -> bool:
    return _MISSING in text or _FOUND.search(text) is not None


def read_log(text: str, source: str) -> Workload:
    missing, notes = list(_missing_tables(text)), []
    recipe = "blockwise" if any(each.recipe == "blockwise" for each in missing) else "rowwise"
    if others := join_names(
        each.table["format"] or "unquantized routed experts" for each in missing if each.recipe != recipe
    ):
        notes.append(f"Tables in other formats are left out: {others}.")
    missing = [each for each in missing if each.recipe == recipe]
    layers = [from_pair(each.table.group("n", "k"), source) for each in missing if each.table["n"]]
    experts, found = _routed_experts([each for each in missing if each.table["experts"]])
    notes += found
    if not (layers or experts):
        raise InputError(" ".join([f"{source} names no missing table that can be tuned.", *notes]))
    notes.append(f"The engine ran on {join_names(each.table['gpu'] for each in missing)}.")
    return Workload(collect(layers, source) if layers else (), recipe, notes=tuple(notes), experts=experts)


def _missing_tables(text: str) -> Iterator[_Missing]:
    model, seen = None, set()
    for event in _EVENT.finditer(text):
        if event["model"]:
            model = re.sub(r"[\r\n]\s*", "", event["model"])
            continue
        # A terminal may have wrapped the path onto later lines, or a logger put several warnings on one.
        warning = _FOUND.split(text[event.end() : event.end() + 1000].partition(_MISSING)[0])[0]
        path = "".join(warning.split()).partition(".json")[0] + ".json"
        # A second table, for the down projection alone, is optional.
        if (path, model) not in seen and (table := _TABLE.search(path)) and not table["down"]:
            seen.add((path, model))
            yield _Missing(table, model)


def _routed_experts(missing: list[_Missing]) -> tuple[tuple[ExpertsShape, ...], list[str]]:
    """A MoE table's name has neither the top-k nor the hidden size, so those come from the model's config."""
    from autotune.models.workload import workload

    @cache
    def layers_of(model: str | None) -> tuple[ExpertsShape, ...] | str:
        """Or else why they are not known."""
        try:
            return workload(model).experts if model else "the log does not name the model"
        except InputError as error:
            return f"the log's model cannot be read ({str(error).partition(' Give ')[0].rstrip('.')})"

    shapes, notes = [], []
    for each in missing:
        table, model = each
        count, width, layers = int(table["experts"]), int(table["width"]), layers_of(model)
        held = [] if isinstance(layers, str) else [s for layer in layers if (s := _held(layer, count, width))]
        shapes += held
        if held:
            notes.append(f"The experts' top-k and hidden size are those of {model}.")
        else:
            why = layers if isinstance(layers, str) else f"{model} has none that we can tune with these sizes"
            flags = f"--recipe {each.recipe} --experts {count}xTOPKxHIDDENx{width}"
            notes.append(left_out(f"{why}. To tune them, give {flags} in place of the log"))
    return merge_experts([shape] for shape in shapes), list(dict.fromkeys(notes))


def _held(layer: ExpertsShape, count: int, width: int) -> ExpertsShape | None:
    """The model's layer on a rank that holds `count` experts of this width, if any rank could."""
    if not (count and width) or layer.width % width or count > layer.experts + _MOST_SHARED:
        return None
    shared, ep = max(count - layer.experts, 0), _ranks(layer.experts, count)
    held = replace(layer, experts=count, top_k=layer.top_k + shared, width=width, ep=ep)
    return check_experts(held, held.label)


def _ranks(experts: int, count: int) -> int:
    """The likeliest EP size at which a rank holds `count` experts.

    If they do not divide evenly, or some are redundant, a rank holds one more or one less than its share.
    """
    ranks = max(experts / count, 1)
    power = 1 << round(math.log2(ranks))
    return power if experts % count and abs(experts / power - count) <= 1 else round(ranks)
