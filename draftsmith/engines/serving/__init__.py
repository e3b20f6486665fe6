"""Answers from vLLM, SGLang or any other OpenAI-compatible server, given or started here."""
