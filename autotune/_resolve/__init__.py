"""Finds the winner that serves each M. It loads no torch, Triton, Optuna, SQLAlchemy or click."""
