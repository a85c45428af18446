"""A vLLM worker that takes the first GPU, whatever its rank."""

from vllm.v1.worker import gpu_worker


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.local_rank = 0
        super().init_device()
