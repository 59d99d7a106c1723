"""Device code and its launchers, one family a file. Importing any of them imports Triton and torch."""

from autotune_kernels.gpu import common, quantize

# On Triton 3.6 a kernel's cache key depends on whether the functions that it calls had theirs worked out
# before. Two processes that meet the kernels in different orders would then miss each other's binaries.
for _piece in (*vars(common).values(), *vars(quantize).values()):
    getattr(_piece, "cache_key", None)
