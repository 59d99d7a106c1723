"""The plug-in for SGLang. Only `compat.py` imports from SGLang."""
