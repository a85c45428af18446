"""Internal: the operators. A file holds one family, with each operator's public function, fake
kernel and gradient. All take bf16, fp16 or fp32 tensors of any strides, on the CPU or a GPU."""
