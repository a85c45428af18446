"""Internal: `samebits.trace` and `samebits.diff`."""
