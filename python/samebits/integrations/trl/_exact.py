"""GRPO's steps with `samebits.Gradients`, so that a run does not depend on its layout."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor

from ...distributed._group import Group
from ...optim import AdamW
from .._gradients import Gradients

# Each divides a sum over tokens by a number that belongs to the whole step.
_LOSSES = ("dapo", "dr_grpo", "cispo")


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"GRPOTrainer: with exact_gradients, {reason}")


def check(trainer: Any) -> None:
    args = trainer.args
    if args.loss_type not in _LOSSES:
        _refuse(f"loss_type={args.loss_type!r} rounds by the micro-batch; use one of {_LOSSES}")
    for name, is_set, way_out in [
        ("router_aux_loss_coef", trainer.aux_loss_enabled, 0.0),
        ("entropy_coef", args.entropy_coef != 0, 0.0),
        ("use_adaptive_entropy", args.use_adaptive_entropy, False),
        ("top_entropy_quantile", args.top_entropy_quantile < 1, 1.0),
        ("importance_sampling_level", args.importance_sampling_level != "token", "token"),
        ("off_policy_mask_threshold", args.off_policy_mask_threshold is not None, None),
    ]:
        if is_set:
            _refuse(f"a token's loss may not depend on its micro-batch; set {name}={way_out!r}")
    if args.gradient_accumulation_steps % args.steps_per_generation != 0:
        _refuse(
            f"steps_per_generation={args.steps_per_generation} would let each process choose a "
            "step's sequences; make it divide gradient_accumulation_steps"
        )
    if trainer.is_fsdp_enabled or args.n_gpu > 1:
        _refuse("each process needs the whole model on one device; use torchrun without FSDP")
    if args.torch_compile or args.fp16:
        _refuse("the model runs eagerly in bf16; leave out torch_compile and fp16")
    kind = type(trainer.optimizer) if trainer.optimizer else None
    if kind := kind or (trainer.optimizer_cls_and_kwargs or [None])[0]:
        if not issubclass(kind, AdamW):
            _refuse(f"the optimizer has to be samebits.optim.AdamW, and is a {kind.__name__}")
    elif args.optim not in ("adamw_torch", "adamw_torch_fused"):
        _refuse(f"the optimizer is AdamW; leave out optim={args.optim.value!r}")
    else:
        trainer.optimizer_cls_and_kwargs = AdamW, trainer.get_optimizer_cls_and_kwargs(args)[1]


def loss_of(trainer: Any, compute: Callable[[dict[str, Any]], Tensor], inputs: Any) -> Tensor:
    """TRL divides by the processes and the micro-batches in turn, and each division rounds. So it
    is given counts that make it return the plain sum, which is then divided once."""
    args, processes = trainer.args, trainer.accelerator.num_processes
    count = inputs["num_items_in_batch"].clamp(min=1)
    if args.loss_type == "dr_grpo":
        count = torch.full_like(count, args.generation_batch_size * trainer.max_completion_length)
    count = count * max(trainer.current_gradient_accumulation_steps // args.steps_per_generation, 1)
    neutral = torch.tensor(processes * args.steps_per_generation, dtype=torch.float64, device="cpu")
    kind = "cispo" if args.loss_type == "cispo" else "dapo"
    with mock.patch.multiple(trainer, current_gradient_accumulation_steps=1, loss_type=kind):
        total = compute(inputs | {"num_items_in_batch": neutral})
    return total.float().div(count.float())


def seeds_of(trainer: Any, prompts: list[list[int]], sharers: int = 1) -> list[int]:
    """From the run's seed, the rollout's number and each prompt's place among all processes'. The
    prompts are those of that many neighbouring processes."""
    args = trainer.args
    rollout = trainer._step // (args.steps_per_generation * args.num_iterations)
    first = trainer.accelerator.process_index // sharers * len(prompts)
    keys = (repr((args.seed, rollout, row, list(ids))) for row, ids in enumerate(prompts, first))
    digests = (hashlib.blake2b(key.encode(), digest_size=7).digest() for key in keys)
    return [int.from_bytes(digest, "little") for digest in digests]


def _seeded(trainer: Any, generate: Any, prompts: Any, sampling_params: Any, **options: Any) -> Any:
    import msgspec  # which vLLM's settings are made with

    sharers = trainer.vllm_generation.tensor_parallel_size
    seeds = seeds_of(trainer, [prompt["prompt_token_ids"] for prompt in prompts], sharers)
    each = [msgspec.structs.replace(sampling_params, seed=seed) for seed in seeds]
    return generate(prompts, sampling_params=each, **options)


@contextlib.contextmanager
def seeded_vllm(trainer: Any) -> Iterator[None]:
    """Gives each request of the engine in this process a seed. A server takes one for them all."""
    with contextlib.ExitStack() as patches:
        if trainer.args.vllm_mode == "colocate":
            engine = trainer.vllm_generation.llm
            seeded = functools.partial(_seeded, trainer, engine.generate)
            patches.enter_context(mock.patch.object(engine, "generate", seeded))
        yield


class Steps(contextlib.ExitStack):
    """Those of one call of `train`."""

    _gradients: Gradients | None = None

    def run(self, trainer: Any, model: Any, step: Callable[[], Tensor]) -> Tensor:
        """`step` is one micro-batch's. DDP has by now given every process the same weights."""
        accelerator = trainer.accelerator
        if self._gradients is None:
            replicas = None
            if accelerator.num_processes > 1:
                device = next(trainer.model.parameters()).device
                replicas = self.enter_context(
                    Group(device=device, timeout=trainer.args.ddp_timeout)
                )
            self._gradients = self.enter_context(Gradients(trainer.model, replicas))
        with accelerator.no_sync(model):
            loss = step()
        if accelerator.sync_gradients:
            self._gradients.finish()
        result: Tensor = loss * accelerator.num_processes  # the log has the processes' mean
        return result
