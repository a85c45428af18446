"""What happens when SGLang finds the plug-in turned on."""

from .._engines import Engine

SGLANG = Engine(
    "SGLang",
    "0.5.23",
    "--context-length",
    "--json-model-override-args",
    {"fp8": "block", "w8a8_fp8": "token", "mxfp8": "mxfp8"},
)


def register(variable: str) -> None:
    shards = SGLANG.shards_in(variable)
    SGLANG.check_version()
    from . import _hooks

    _hooks.install(shards)
