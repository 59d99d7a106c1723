"""Torch modules over `autotune.runtime`. Private: use `autotune.Linear`."""
