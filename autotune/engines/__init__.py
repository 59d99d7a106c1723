"""What concerns vLLM and SGLang: their tuned tables, and our plug-ins for them."""
