"""TRL's GRPO, with its models converted and its head replaced."""

import contextlib
import dataclasses
import functools
import os
import warnings
from typing import Any, NoReturn
from unittest import mock

import torch
import trl
from torch import Tensor

from ...nn._clip import clip_grad_norm_
from ..transformers._adapters import without_peft
from ..transformers._checkpoint import was_quantized
from ..transformers._conversion import convert
from ..transformers._gather import sampler_weights
from ..transformers._layers import set_precision
from ..transformers._refusals import is_converted
from ..transformers._saving import is_divided

#: The releases of TRL whose internals this package knows. pyproject.toml's extra has the same.
VERSION = "1.20"
GAP = "samebits/max_logprob_gap"


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"GRPOTrainer: {reason}")


if not trl.__version__.startswith(VERSION + "."):
    _refuse(
        f"TRL is {trl.__version__}, and samebits takes only {VERSION}.x; install 'trl=={VERSION}.*'"
    )

from trl.generation import vllm_generation  # noqa: E402
from trl.trainer import grpo_trainer  # noqa: E402

from . import _exact, _generate, _head  # noqa: E402


def _check(args: Any) -> None:
    for name in "use_liger_kernel", "use_transformers_continuous_batching", "deepspeed":
        if getattr(args, name, None):
            _refuse(f"{name} would run other kernels than samebits'; leave it out")
    overrides = getattr(args, "generation_kwargs", None) or {}
    if "temperature" in overrides and overrides["temperature"] != args.temperature:
        _refuse("generation_kwargs gives only the sampler a temperature; set temperature instead")


def _options_for_init(args: Any) -> dict[str, Any]:
    """What TRL must not act on. samebits makes the fp32 head itself. TRL's correction for a filter
    needs vLLM's own sampler, and samebits compares log-probabilities before any filter."""
    is_filtered = args.top_p < 1 or (args.top_k or 0) > 0 or (args.min_p or 0) > 0
    return {"cast_lm_head_to_fp32": False} | (
        {"vllm_importance_sampling_correction": False} if is_filtered else {}
    )


def _adapt_fsdp(plugin: Any) -> None:
    if plugin.fsdp_version != 2:
        _refuse("FSDP's first version hides the weights; set fsdp_version to 2")
    # accelerate before 1.16 has FSDP round whatever the model returns, log-probabilities too.
    if (policy := plugin.mixed_precision_policy) is not None:
        plugin.mixed_precision_policy = dataclasses.replace(policy, output_dtype=None)


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """`trl.GRPOTrainer` with an importance ratio of exactly 1. It takes the same arguments.

    It converts the model and the reference model with these `shards`, scores tokens with
    `samebits.token_logprobs`, and samples with `samebits.sample`: in `generate`, or with `use_vllm`
    in the vLLM plug-in. `shards` defaults to `SAMEBITS_SHARDS`, and then as in `convert`.
    With `quant`, both models and the sampler run in FP8, and the weights stay as masters.

    With `exact_gradients`, it trains with `samebits.Gradients` and `samebits.optim.AdamW`, and
    seeds each completion. The weights then do not depend on the processes or the micro-batches.

    It logs `samebits/max_logprob_gap`, the largest difference between a token's log-probability in
    the sampler and in the trainer, and warns unless that is 0.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        shards: int | None = None,
        quant: str | None = None,
        exact_gradients: bool = False,
        **options: Any,
    ) -> None:
        _check(args)
        variable = os.environ.get("SAMEBITS_SHARDS", "").strip()
        self._engine_shards = int(variable) if variable.isdecimal() else None
        self._shards = self._engine_shards if shards is None else shards
        self._quant, self._is_exact = quant, exact_gradients
        self._head_dtype = torch.float32 if args and args.cast_lm_head_to_fp32 else None
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(grpo_trainer, "add_fused_lm_head", self._adopt))
            if args is not None:
                patches.enter_context(mock.patch.multiple(args, **_options_for_init(args)))
            if engine := getattr(vllm_generation, "LLM", None):
                start = functools.partial(self._start_vllm, engine)
                patches.enter_context(mock.patch.object(vllm_generation, "LLM", start))
            super().__init__(model, reward_funcs, args, *others, **options)
        if self.use_vllm:
            self.vllm_generation._iter_named_params = lambda: sampler_weights(self.model)
        if exact_gradients:
            _exact.check(self)

    def _adopt(self, model: Any, temperature: float, **_: object) -> None:
        """TRL calls this for the model, and then for the reference model."""
        if self.is_fsdp_enabled:
            _adapt_fsdp(self.accelerator.state.fsdp_plugin)
        is_half = self.args.fp16 or (model.dtype == torch.float16 and not self.args.bf16)
        self._compute_dtype = torch.float16 if is_half else torch.bfloat16
        if was_quantized(model):
            _refuse(
                "the model's weights are FP8, which is not trained; pass a bf16 one, and quant="
            )
        if not is_converted(model):
            convert(model, None, self._shards, None, None, self._quant)
        config = model.config.get_text_config()
        if is_divided(model):
            _refuse("the model is divided among ranks, and TRL's ranks each need a whole one")
        elif self._shards not in (None, found := config.samebits_shards):
            _refuse(f"the model was converted with shards={found}, but shards is {self._shards}")
        elif self._quant not in (None, found := getattr(config, "samebits_quant", None)):
            _refuse(f"the model was converted with quant={found!r}, but quant is {self._quant!r}")
        self._quant = getattr(config, "samebits_quant", self._quant)
        self._longrope = getattr(config, "samebits_longrope", None)
        chosen = {getattr(module, "_compute_dtype", None) for module in model.modules()}
        for dtype in chosen - {None, self._compute_dtype}:
            _refuse(f"the model has compute_dtype={dtype}, but the trainer {self._compute_dtype}")
        self._shards = config.samebits_shards
        starts_vllm = self.args.use_vllm and self.args.vllm_mode == "colocate"
        if starts_vllm and self._engine_shards != self._shards:
            _refuse(f"use_vllm needs SAMEBITS_SHARDS={self._shards} in the environment")
        heads = (getattr(module, "_out_dtype", None) for module in model.lm_head.modules())
        self._head_dtype = self._head_dtype or next(filter(None, heads), None)
        set_precision(model, self._compute_dtype, self._head_dtype)
        _head.add_scoring(model, temperature)

    def _start_vllm(self, engine: Any, **options: Any) -> Any:
        overrides: dict[str, Any] = {"samebits_shards": self._shards, "samebits_quant": self._quant}
        overrides |= {"samebits_longrope": self._longrope} if self._longrope else {}
        overrides |= {"head_dtype": "float32"} if self._head_dtype else {}
        return engine(**options, dtype=self._compute_dtype, hf_overrides=overrides)

    def _generate_single_turn(self, prompt_ids: Any, *arguments: Any, **options: Any) -> Any:
        generate = functools.partial(
            super()._generate_single_turn, prompt_ids, *arguments, **options
        )
        if self.use_vllm:
            with _exact.seeded_vllm(self) if self._is_exact else contextlib.nullcontext():
                return generate()
        seeds = torch.randint(1 << 62, (len(prompt_ids),))
        seeds = torch.tensor(_exact.seeds_of(self, prompt_ids)) if self._is_exact else seeds
        policy = without_peft(self.accelerator.unwrap_model(self.model))
        with _generate.recorded(policy, seeds, self.temperature) as steps:
            completions, _, candidates = generate()
        rows = zip(torch.stack(steps, 1).tolist(), completions, strict=True)
        return completions, [row[: len(tokens)] for row, tokens in rows], candidates

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **options: Any) -> Any:
        results = super()._get_per_token_logps_and_entropies(*arguments, **options)
        self._latest_logprobs: Tensor = results[0].detach()
        return results

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """transformers saves some weights, such as experts', under their published names, and only
        `from_pretrained` reads those back. Its trainer would resume without them."""
        own, warn = self.model if model is None else model, self._issue_warnings_after_load

        def load_the_rest(outcome: Any) -> None:
            if outcome.missing_keys and outcome.unexpected_keys:
                saved = type(own).from_pretrained(resume_from_checkpoint, dtype=own.dtype)
                outcome = own.load_state_dict(saved.state_dict())
            warn(outcome)

        with mock.patch.object(self, "_issue_warnings_after_load", load_the_rest):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        with _exact.Steps() as self._steps:
            return super()._inner_training_loop(*arguments, **options)

    def training_step(self, model: Any, *arguments: Any, **options: Any) -> Any:
        step = functools.partial(super().training_step, model, *arguments, **options)
        return self._steps.run(self, model, step) if self._is_exact else step()

    def _clip_grad_norm(self, model: Any) -> Any:
        if self._is_exact:
            return clip_grad_norm_(self.model, self.args.max_grad_norm)
        return super()._clip_grad_norm(model)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        compute = functools.partial(super()._compute_loss, model)
        is_exact = self._is_exact and self.model.training
        loss = _exact.loss_of(self, compute, inputs) if is_exact else compute(inputs)
        # TRL has kept those from the time of sampling if the weights may have changed since.
        trained = inputs.get("old_per_token_logps", self._latest_logprobs)
        is_sampled = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
        gaps = (trained - inputs["sampling_per_token_logps"]).abs().where(is_sampled, 0)
        logged = self._metrics["train" if self.model.training else "eval"][GAP]
        # TRL logs the mean of the list.
        so_far = torch.cat([self.accelerator.gather(gaps.max()[None]), gaps.new_tensor(logged)])
        logged[:] = [so_far.max().item()]
        if logged[0] != 0:
            warnings.warn(
                f"GRPOTrainer: the sampler's log-probabilities are not the trainer's; see {GAP}. A "
                "vLLM server needs the same SAMEBITS_SHARDS, dtype, head_dtype and quantization",
                stacklevel=1,
            )
        return loss
