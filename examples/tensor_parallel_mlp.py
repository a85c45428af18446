"""A tensor-parallel MLP block that prints the same digest on 1, 2, 4 or 8 ranks, CPU or GPU.

torchrun --standalone --nproc-per-node 4 examples/tensor_parallel_mlp.py
"""

import hashlib
import os

import torch
import torch.distributed as dist

import samebits as sb

TOKENS, HIDDEN, INNER = 37, 256, 1024
SHARDS = 8  # the largest world that the block will run on


def seeded(seed: int, *shape: int, scale: float) -> torch.Tensor:
    """From whole numbers, which every machine draws alike."""
    numbers = torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(seed))
    return (numbers * scale).to(torch.bfloat16)


class Block(torch.nn.Module):
    def __init__(self, g: sb.Group) -> None:
        super().__init__()
        self.group = g
        self.up = sb.nn.ColumnParallelLinear(HIDDEN, INNER, g, bias=False, dtype=torch.bfloat16)
        self.activation = sb.nn.ReLUSquared()
        self.input_scale = torch.tensor(1 / 16, device=g.device)
        self.down = sb.nn.RowParallelLinear(
            INNER,
            HIDDEN,
            g,
            dtype=torch.bfloat16,
            shards=SHARDS,
            quant="token",
            sequence_parallel=True,
        )
        self.norm = sb.nn.RMSNorm(HIDDEN, device=g.device, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.activation(self.up(x), quant=self.input_scale)
        own_rows = self.norm(self.down(inner))
        return self.group.all_gather(own_rows)[: len(x)]


@torch.no_grad()
def digest(g: sb.Group) -> str:
    block = Block(g)
    block.load_state_dict(  # every rank loads the whole checkpoint, and keeps its part
        {
            "up.weight": seeded(1, INNER, HIDDEN, scale=2**-10),
            "down.weight": seeded(2, HIDDEN, INNER, scale=2**-11),
            "down.bias": seeded(3, HIDDEN, scale=2**-8),
            "norm.weight": 1 + seeded(4, HIDDEN, scale=2**-9),
        }
    )
    y = block(seeded(0, TOKENS, HIDDEN, scale=2**-6).to(g.device))
    g.synchronize()
    return hashlib.sha256(bytes(y.view(torch.uint8).flatten().tolist())).hexdigest()[:32]


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    with sb.Group() as g:
        result = digest(g)
        if g.rank == 0:
            print(f"world size {g.world_size} on {g.device.type}: {result}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
