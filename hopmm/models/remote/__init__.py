"""Runs the LLM in a vLLM server, which gets each prompt as embeddings."""
