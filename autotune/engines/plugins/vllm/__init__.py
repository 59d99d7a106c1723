"""The plug-in for vLLM. Only `compat.py` imports from vLLM."""
