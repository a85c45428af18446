"""The entry points that vLLM calls in each of its processes.

vLLM carries on without a plug-in that fails to import, but stops at one that fails when it is
called. So this package imports nothing of samebits until then, and without SAMEBITS_SHARDS never.
"""

import os

VARIABLE = "SAMEBITS_SHARDS"


def register() -> None:
    if VARIABLE in os.environ:
        from samebits.integrations.vllm import _plugin

        _plugin.register(os.environ[VARIABLE])


def platform() -> str | None:
    if VARIABLE not in os.environ:
        return None
    from samebits.integrations.vllm import _plugin

    return _plugin.platform()
