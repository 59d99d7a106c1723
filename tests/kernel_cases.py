"""One config for each path through the kernels, and the recipes that they are tried in."""

from autotune_kernels.config import Config
from autotune_kernels.legality import why_illegal

RECIPES = {
    "rowwise": {"recipe": "rowwise"},
    "precise": {"recipe": "rowwise", "precise": True},
    "tensorwise": {"recipe": "tensorwise"},
    "static": {"recipe": "tensorwise", "static": True},
    "blockwise": {"recipe": "blockwise"},
}

_SWAPPED = {"block_m": 16, "block_n": 64, "block_k": 128, "fold": 1, "split_k": 1, "stages": 3, "warps": 4}
_SWAPPED |= {"widen": 0, "prefetch": 1}
_TILED = {"block_m": 64, "block_n": 128, "block_k": 128, "stages": 3, "warps": 4, "group_m": 8, "tma": 0}
_PIPELINE = {"block_m": 64, "block_n": 64, "block_k": 128, "fold": 1, "stages": 3, "teams": 1, "group_m": 8}
_PIPELINE |= {"store_parts": 0}
_FOLDED = _PIPELINE | {"block_m": 16, "block_n": 16, "fold": 4, "block_k": 256}
_LARGE = _PIPELINE | {"block_m": 128, "block_n": 128, "store_parts": 1, "teams": 2}

KERNELS = {
    "gemv": ("gemv", {"block_n": 16, "block_k": 1024, "warps": 8}),
    "swapped": ("swapped", _SWAPPED),
    "split-k": ("swapped", _SWAPPED | {"split_k": 4, "fold": 2, "block_n": 32}),
    "widened": ("swapped", _SWAPPED | {"widen": 1, "fold": 2, "block_n": 16, "block_m": 8}),
    "sliced": ("sliced", {"block_m": 16, "block_n": 16, "warps": 8}),
    "sliced-two-warps": ("sliced", {"block_m": 8, "block_n": 32, "warps": 2}),
    "sliced-large": ("sliced", {"block_m": 32, "block_n": 32, "warps": 4}),
    "tiled": ("tiled", _TILED),
    "tiled-tma": ("tiled", _TILED | {"tma": 1}),
    "hopper": ("hopper", _PIPELINE | {"warps": 4}),
    "hopper-folded": ("hopper", _FOLDED | {"warps": 4}),
    "hopper-two-consumers": ("hopper", _LARGE | {"warps": 4}),
    "hopper-wide": ("hopper", _LARGE | {"block_n": 256, "teams": 1, "warps": 8, "store_parts": 2}),
    "hopper-side-panel": ("hopper", _LARGE | {"block_n": 96, "warps": 4, "store_parts": 2}),
    "hopper-side-panel-plain": ("hopper", _PIPELINE | {"block_n": 48, "warps": 4}),
    "precise-side-panel": ("hopper_precise", _LARGE | {"block_n": 192, "store_parts": 2, "stages": 4}),
    "precise-side-panel-plain": ("hopper_precise", _PIPELINE | {"block_n": 96}),
    "precise": ("hopper_precise", _PIPELINE | {"block_k": 256}),
    "precise-folded": ("hopper_precise", _FOLDED),
    "precise-two-consumers": ("hopper_precise", _LARGE),
    "precise-overlapped": ("hopper_precise", _LARGE | {"stages": 5}),
    "precise-slabs": ("hopper_precise", _LARGE | {"block_m": 256, "store_parts": 2, "stages": 4}),
    "scaled_mm": ("scaled_mm", {"per_tensor": 0}),
    "scaled_mm-tensor": ("scaled_mm", {"per_tensor": 1}),
}


def configs_for(problem, device, pdl):
    """Those of KERNELS that are legal, by name."""
    found = {}
    for name, (kernel, params) in KERNELS.items():
        config = Config.of(kernel, **params, pdl=int(pdl))
        if not pdl and "prefetch" in params:
            config = Config.of(kernel, **config.params | {"prefetch": 0})
        if not why_illegal(config, problem, device):
            found[name] = config
    return found


_GATED = _PIPELINE | {"block_n": 128}
_GATED_FOLDED = _FOLDED | {"block_n": 32, "block_k": 128}
_GATED_WIDE = _LARGE | {"block_n": 256}

GATED_KERNELS = {
    "gemv": ("gated_gemv", {"block_n": 16, "block_k": 1024, "warps": 8}),
    "hopper": ("gated_hopper", _GATED | {"warps": 4}),
    "hopper-folded": ("gated_hopper", _GATED_FOLDED | {"warps": 4}),
    "hopper-two-consumers": ("gated_hopper", _LARGE | {"warps": 4}),
    "hopper-wide": ("gated_hopper", _GATED_WIDE | {"teams": 1, "warps": 8}),
    "precise": ("gated_hopper_precise", _GATED),
    "precise-folded": ("gated_hopper_precise", _GATED_FOLDED),
    "precise-wide": ("gated_hopper_precise", _GATED | {"block_n": 256, "store_parts": 1}),
    "precise-wide-overlapped": ("gated_hopper_precise", _GATED_WIDE | {"stages": 4}),
    "precise-wide-in-halves": ("gated_hopper_precise", _GATED_WIDE | {"store_parts": 2}),
}


def gated_configs_for(mlp, device, pdl):
    """Those of GATED_KERNELS that are legal, by name."""
    found = {name: Config.of(kernel, **p, pdl=int(pdl)) for name, (kernel, p) in GATED_KERNELS.items()}
    return {name: config for name, config in found.items() if not why_illegal(config, mlp, device)}


_EXPERTS_GEMV = {"block_n": 16, "block_k": 256, "down_block_n": 32, "down_block_k": 128, "warps": 8}
_EXPERTS_TILED = {"block_m": 16, "down_block_n": 128, "stages": 2, "down_stages": 3, "warps": 4}
_EXPERTS_HOPPER = {"block_m": 128, "down_block_n": 256, "stages": 4, "down_stages": 4}

EXPERT_KERNELS = {
    "gemv": ("experts_gemv", _EXPERTS_GEMV),
    "gemv-many-slots": ("experts_gemv", _EXPERTS_GEMV | {"down_block_n": 8}),
    "swapped": ("experts_tiled", _EXPERTS_TILED),
    "tiled": ("experts_tiled", _EXPERTS_TILED | {"block_m": 64, "down_block_n": 64, "warps": 8}),
    "hopper": ("experts_hopper", {"block_m": 64, "down_block_n": 128, "stages": 5, "down_stages": 8}),
    "hopper-two-consumers": ("experts_hopper", _EXPERTS_HOPPER | {"down_block_n": 128, "stages": 3}),
    "hopper-overlapped": ("experts_hopper", _EXPERTS_HOPPER),
}


def expert_configs_for(problem, device, pdl):
    """Those of EXPERT_KERNELS that are legal, by name."""
    found = {name: Config.of(kernel, **p, pdl=int(pdl)) for name, (kernel, p) in EXPERT_KERNELS.items()}
    legal = {name: config for name, config in found.items() if not why_illegal(config, problem, device)}
    return {
        name: config for name, config in legal.items() if name != "gemv-many-slots" or "gemv" not in legal
    }
