"""Internal: the SGLang plug-in. SGLang enters it through the package `_samebits_sglang`."""
