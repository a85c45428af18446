"""GRPO with `exact_gradients`, in the real TRL."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import trl_support
from torch.distributed.elastic.utils.distributed import get_free_port
from trl_support import outcome, train_in_torchrun, trainer_of
from vllm_support import in_new_process

from samebits.integrations.trl import _exact

pytestmark = pytest.mark.usefixtures("restored_environment")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return trl_support.save_model(tmp_path_factory.mktemp("model"))


def layout(micro_batch, processes=1, **settings):
    """A step has 12 sequences."""
    sizes = {"per_device_train_batch_size": micro_batch}
    sizes["gradient_accumulation_steps"] = 12 // (micro_batch * processes)
    return sizes | {"exact": True} | settings


@pytest.mark.parametrize(
    "settings",
    [{}, {"lora": {}, "loss_type": "dr_grpo"}, {"num_iterations": 2, "loss_type": "cispo"}],
    ids=["plain", "lora", "off policy"],
)
def test_weights_do_not_depend_on_the_micro_batches(folder, settings):
    first, second = (outcome(folder, layout(size, **settings)) for size in (12, 1))
    assert first[:2] == second[:2]
    assert all(0 < norm < torch.inf for norm in first[1])


def test_two_processes_give_the_weights_of_one_and_their_checkpoint_resumes_on_one(tmp_path):
    folder = trl_support.save_model(tmp_path, "qwen3_moe")
    options = {"router_aux_loss_coef": 0.0, "model_init_kwargs": {"dtype": "bfloat16"}}
    saving = {"ddp_backend": "gloo", "save_strategy": "steps", "save_steps": 1}
    train_in_torchrun(folder, 2, layout(2, 2, **options, **saving), CUDA_VISIBLE_DEVICES="")
    digest, norms, losses = outcome(folder, layout(4, **options))
    for rank in range(2):
        found = json.loads(Path(folder, f"outcome-{rank}").read_text())
        assert found == [digest, norms, pytest.approx(losses, abs=1e-4)]
    assert outcome(folder, layout(6, **options), f"{folder}/run/checkpoint-1")[:2] == (
        digest,
        norms,
    )


@pytest.mark.parametrize(("family", "lora"), [("gemma3", None), ("llama", {})])
def test_run_resumes_with_weights_that_are_saved_under_other_names(tmp_path, family, lora):
    folder, settings = trl_support.save_model(tmp_path, family), layout(12, lora=lora, max_steps=2)
    wanted = outcome(folder, settings | {"save_strategy": "steps", "save_steps": 1})
    assert outcome(folder, settings, f"{folder}/run/checkpoint-1") == wanted


@pytest.mark.parametrize("loss_type", ["dapo", "dr_grpo", "cispo"])
@pytest.mark.parametrize("steps_per_generation", [2, 4])
def test_loss_and_gradients_have_the_scale_of_trls_own(folder, loss_type, steps_per_generation):
    def first_step(exact):
        options = {"loss_type": loss_type, "steps_per_generation": steps_per_generation}
        trainer = trainer_of(
            folder,
            **layout(2, max_steps=1, **options)
            | {"exact": exact, "gradient_accumulation_steps": 4},
        )
        trainer.train()
        return [trainer.state.log_history[0][key] for key in ("grad_norm", "loss")]

    # Both runs then draw the same completions.
    with (
        mock.patch.object(_exact, "seeds_of", lambda _, prompts: range(len(prompts))),
        mock.patch.object(torch, "randint", lambda _, shape: torch.arange(*shape)),
    ):
        assert first_step(True) == pytest.approx(first_step(False), rel=5e-3, abs=1e-6)


def test_vllm_gives_the_run_that_generate_does(folder, device):
    settings = layout(3, device=device, max_steps=2, use_vllm=True)
    found = in_new_process(
        device, both_samplers, folder, settings, MASTER_PORT=str(get_free_port())
    )
    assert found[0][:2] == found[1][:2]


def both_samplers(folder, settings):
    return [outcome(folder, settings | {"use_vllm": use_vllm}) for use_vllm in (True, False)]


def test_what_depends_on_the_layout_is_refused(folder):
    for words, settings in [
        ("loss_type='bnpo'", {"loss_type": "bnpo"}),
        ("entropy_coef=0", {"entropy_coef": 0.1}),
        ("top_entropy_quantile=1", {"top_entropy_quantile": 0.5}),
        ("importance_sampling_level='token'", {"importance_sampling_level": "sequence"}),
        ("steps_per_generation=4", {"steps_per_generation": 4}),
        ("leave out optim='sgd'", {"optim": "sgd"}),
        ("torch_compile", {"torch_compile": True}),
    ]:
        with pytest.raises(RuntimeError, match=f"with exact_gradients, .*{words}"):
            trainer_of(folder, exact=True, **settings)
