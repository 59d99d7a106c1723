"""`autotune audit`: what an engine would ignore, crash on or get wrong in a table."""
