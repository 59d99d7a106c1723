"""Device code and its launchers, one family per file. Each module imports Triton and torch."""
