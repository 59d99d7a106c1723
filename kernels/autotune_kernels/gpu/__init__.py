"""Device code and its launchers, one family a file. Importing any of them imports Triton and torch."""
