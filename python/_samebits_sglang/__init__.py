"""The entry points that SGLang calls in each of its processes.

SGLang logs a plug-in's exception and serves without it, so a failure here ends the process. Without
SAMEBITS_SHARDS, this package imports nothing of samebits.
"""

import os
import sys
import traceback

VARIABLE = "SAMEBITS_SHARDS"


def register() -> None:
    if VARIABLE not in os.environ:
        return
    try:
        from samebits.integrations.sglang import _plugin

        _plugin.register(os.environ[VARIABLE])
    except Exception as error:
        is_refusal = str(error).startswith("samebits: ")
        sys.exit(str(error) if is_refusal else traceback.format_exc())


def platform() -> str | None:
    """SGLang's own for the CPU, if there is no GPU. SGLang would choose that only with
    SGLANG_USE_CPU_ENGINE, which needs kernels that its ordinary build lacks."""
    if VARIABLE not in os.environ:
        return None
    import torch

    return None if torch.cuda.is_available() else "sglang.srt.platforms.cpu.CpuSRTPlatform"
