"""Hugging Face's `tokenizer.json`, as a model."""
