"""Internal: what `samebits.transformers` does to a model of Hugging Face's transformers."""

# It has to watch for peft's layers in a process that only unpickles a converted model, too.
from . import _adapters as _adapters
