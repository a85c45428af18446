"""The platform on which vLLM's ordinary build, which has no CPU kernels, serves without a GPU."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform

from . import _hooks

_LARGEST_CACHE = 4 << 30


class Platform(CpuPlatform):  # type: ignore[misc]
    @classmethod
    def import_kernels(cls) -> None:
        _hooks.define_missing_cpu_operator()

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """vLLM's are for a Triton that compiles for the CPU. This one interprets."""
        _hooks.interpret_tritons_library()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """By default vLLM gives each rank a NUMA node, and nearly all of its memory."""
        super().check_and_update_config(vllm_config)
        parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
        ranks = parallel.world_size * max(parallel.data_parallel_size_local, 1)
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // ranks, 1)))
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            room = min(_LARGEST_CACHE, cls.get_device_total_memory() // 8)
            cache.kv_cache_memory_bytes = room // ranks
        vllm_config.kernel_config.enable_jit_warmup = False
