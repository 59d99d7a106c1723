"""A layer that was pickled by release 0.1.0 names `runner_for` in this module."""

from autotune.runtime.runner import runner_for

__all__ = ["runner_for"]
