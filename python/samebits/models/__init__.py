"""Internal: one decoder, and a description of each model family from which it is built. Nothing
here imports transformers or an engine."""
