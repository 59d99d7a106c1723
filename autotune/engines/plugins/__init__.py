"""Our kernels inside vLLM and SGLang. Each engine calls its entry point in `entry.py` as it starts."""
