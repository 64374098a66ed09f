"""Any vision-language model of transformers, divided into an encoder, an adapter and an LLM."""
