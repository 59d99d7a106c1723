"""What the shell offers for a flag's value. Once completion is on, it offers no files unless told to."""

from __future__ import annotations

import click
from click.shell_completion import CompletionItem

from autotune_kernels.device import SHORT_NAMES


def files(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def gpus(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [name for name in SHORT_NAMES if name.startswith(typed)]


def models(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Presets or else files: bash cannot offer both at once."""
    from autotune.models.presets import PRESETS

    presets = [CompletionItem(name) for name in PRESETS if name.startswith(typed)]
    return presets or files(context, parameter, typed)
