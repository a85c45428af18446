"""Internal: what `samebits.transformers` does to a model of Hugging Face's transformers."""
