"""Records for the storage tests."""

from dataclasses import replace

from autotune_db.records import Gpu, Key, Layer, Measurement, Pick, Provenance, Winner

H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 132)
LAYER = Layer(4096, 14336, "rowwise", precise=False, static=False)
KEY = LAYER.key
MEASURED = Provenance("2.11.0", "3.6.0", "580.65.06", "2026-01-31T12:00:00Z", replayed=False)
REPLAYED = replace(MEASURED, replayed=True)
FAST = Pick("fast", {"block_m": 16, "split_k": 4}, "0f3a", 21.5)
PORTABLE = Pick("portable", {"block_m": 32, "swap": 0}, "77c1", 0.1 + 0.2)


def winner(**changes):
    return replace(Winner(H100, KEY, 9, 16, "graph", True, 40.25, FAST, PORTABLE, MEASURED), **changes)


def dated(day, **changes):
    return winner(provenance=replace(MEASURED, date=f"2026-02-{day:02}T00:00:00Z"), **changes)


def measurement(**changes):
    first = Measurement(KEY, 16, "graph", "search", "fast", FAST.config, "0f3a", "ok", 21.5, "")
    return replace(first, **changes)


# What the files in `frozen` hold, in slot order. Like those files, this list never changes.
VERSION_1 = [
    winner(),
    winner(provenance=REPLAYED, runner_up=None),
    winner(m_min=4097, m_max=None, mode="eager", beats_baseline=False),
    winner(
        gpu=Gpu('Ünï "GPU"\'); DROP TABLE gpus; -- :n %s ?', 89, 58),
        key=Layer(2**31 - 1, 1, "tensorwise", precise=True, static=True).key,
        beats_baseline=False,
        best=None,
        runner_up=None,
    ),
]

# The same for version 2. Its other keys are as near to a dense layer's as they can be.
_LAST_GPU = VERSION_1[-1].gpu
VERSION_2 = [
    *VERSION_1,
    winner(gpu=_LAST_GPU, key=Key("dense", KEY.fields | {"fused": True}), beats_baseline=False),
    winner(gpu=_LAST_GPU, key=Key("experts", KEY.fields), runner_up=None),
    winner(gpu=_LAST_GPU, key=Key("odd'; --", {'é "%s': "a\nb", "zero": 0}), m_max=None),
]
