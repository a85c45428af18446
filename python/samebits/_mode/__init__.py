"""Internal: `samebits.mode()`, which puts samebits' kernels in the place of PyTorch's. A package
without the underscore would hide the function of that name."""
