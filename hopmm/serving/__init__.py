"""OpenAI's chat API over a model, and the web page."""
