"""`autotune bench`: the choices that lookup gives, timed against other ways to run a layer."""
