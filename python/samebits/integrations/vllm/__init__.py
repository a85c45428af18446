"""Internal: the vLLM plug-in. vLLM enters it through the package `_samebits_vllm`."""
