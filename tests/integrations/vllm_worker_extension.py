"""What an RL framework adds to vLLM's workers: a method of its own, and a way to transfer weights
that needs no GPU."""

import dataclasses

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload


class Extension:
    def load_file(self, path):
        self.model_runner.model.load_weights(load_file(path).items())


@dataclasses.dataclass
class Start(base.WeightTransferInitInfo):
    pass


@dataclasses.dataclass
class Piece(base.WeightTransferUpdateInfo):
    path: str
    names: list[str]


class FileTransfer(base.WeightTransferEngine):
    init_info_cls, update_info_cls = Start, Piece

    def init_transfer_engine(self, init_info):
        self.files = {}

    def start_weight_update(self):
        start_reload(self.model)

    def receive_weights(self, update_info):
        weights = self.files.setdefault(update_info.path, load_file(update_info.path))
        self.model.load_weights((name, weights[name]) for name in update_info.names)

    def finish_weight_update(self):
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self):
        self.files = {}


WeightTransferEngineFactory.register_engine("file", FileTransfer)
