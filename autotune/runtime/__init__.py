"""Functional torch ops on plain tensors, and the dispatch and launch cache behind them. Private."""
