"""The attention back end that vLLM is given, which only hands on what it knows of a step."""

from typing import Any

from vllm.v1.attention import backend


class _Builder(backend.AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)

    @classmethod
    def get_cudagraph_support(cls, *_: object, **__: object) -> Any:
        return backend.AttentionCGSupport.ALWAYS

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: object) -> Any:
        """Its tensors are views of buffers that stay where they are, so a graph can hold them."""
        return common_attn_metadata


class Backend(backend.AttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "SAMEBITS"

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("the decoder calls its own attention")
