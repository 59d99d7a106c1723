"""Tunes the engines' own Triton kernels, and reads and writes their tables."""
