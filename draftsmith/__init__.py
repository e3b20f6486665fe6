"""Train speculative-decoding draft models that vLLM and SGLang serve."""
