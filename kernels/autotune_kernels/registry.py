"""The dense layer's kernel families, by name."""

from __future__ import annotations

from collections.abc import Mapping

from autotune_kernels.families.gemv import Gemv
from autotune_kernels.families.hopper import Hopper
from autotune_kernels.families.hopper_precise import HopperPrecise
from autotune_kernels.families.scaled_mm import ScaledMm
from autotune_kernels.families.spec import DenseFamily
from autotune_kernels.families.swapped import Swapped
from autotune_kernels.families.tiled import Tiled

FAMILIES: Mapping[str, DenseFamily] = {
    family.name: family for family in (Gemv(), Swapped(), Tiled(), Hopper(), HopperPrecise(), ScaledMm())
}
