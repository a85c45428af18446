"""`sb.optim.AdamW`, and its state across layouts."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, KINDS, ROOT, SEEDS, assert_bits, bell, same, values

import samebits as sb
from samebits import reference

SETTINGS = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([0.0, 1e-6, 0.03]),
        "betas": st.sampled_from([(0.9, 0.999), (0.0, 0.0), (0.3, 0.95)]),
        "eps": st.sampled_from([0.0, 1e-8]),
        "weight_decay": st.sampled_from([0.0, 0.1]),
        "amsgrad": st.booleans(),
        "maximize": st.booleans(),
    }
)


def stepped(optimizer, gradients):
    (parameter,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        parameter.grad = gradient.to(parameter.device, parameter.dtype)
        optimizer.step()
    return parameter.detach()


def optimizer_of(weight, kind=sb.optim.AdamW, **settings):
    return kind([torch.nn.Parameter(weight.clone())], **settings)


SHAPES = st.sampled_from([(), (0,), (7,), (33, 65), (40_000,)])
GRADIENTS = [values((8, 16), torch.float32, seed=seed) for seed in range(1, 21)]
WEIGHT = values((8, 16), torch.bfloat16)


@given(SHAPES, st.sampled_from(FLOATS), SETTINGS, KINDS, SEEDS)
def test_steps_match_the_reference(device, shape, dtype, settings, kind, seed):
    weight, *gradients = (values(shape, dtype, kind, seed + i) for i in range(4))
    memory = weight.new_empty(weight.numel() + 1, device=device)
    parameter = torch.nn.Parameter(memory[seed % 2 :][: weight.numel()].view(shape).copy_(weight))
    optimizer = sb.optim.AdamW([parameter], **settings)
    wanted = reference.adamw(weight, gradients, **settings)
    assert_bits(stepped(optimizer, gradients), wanted.to(dtype))
    assert_bits(optimizer.state[parameter].get("master", parameter.detach()), wanted)


@pytest.mark.parametrize("settings", [{}, {"amsgrad": True, "maximize": True, "weight_decay": 0.3}])
def test_steps_follow_pytorchs_in_float64(settings):
    ours = optimizer_of(WEIGHT.float(), lr=torch.tensor(2**-5), fused=True, **settings)
    theirs = optimizer_of(WEIGHT.double(), torch.optim.AdamW, lr=2**-5, **settings)
    torch.testing.assert_close(stepped(ours, GRADIENTS), stepped(theirs, GRADIENTS).float())


def test_master_keeps_small_updates_until_the_weight_is_replaced(device):
    optimizer = optimizer_of(torch.ones(4, dtype=torch.bfloat16, device=device), lr=1e-3)
    assert (stepped(optimizer, [torch.ones(4)]) == 1).all()
    weight = stepped(optimizer, [torch.ones(4)] * 19)
    assert weight.tolist() == pytest.approx([0.98] * 4, abs=2e-3)
    weight[0] = 3
    assert stepped(optimizer, [torch.ones(4)]).tolist() == pytest.approx([3, *[0.98] * 3], abs=4e-3)


def test_transposed_parameter_and_a_closure():
    parameter = torch.nn.Parameter(WEIGHT.T.contiguous().T)

    def closure():
        (loss := (parameter * GRADIENTS[0].bfloat16()).sum()).backward()
        return loss

    before = parameter._version
    assert sb.optim.AdamW([parameter], lr=0.1).step(closure).dim() == 0
    assert parameter._version > before
    assert same(parameter.detach(), stepped(optimizer_of(WEIGHT, lr=0.1), GRADIENTS[:1]))


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_state_dict_keeps_fp32_and_takes_pytorchs(device):
    whole, first = (optimizer_of(WEIGHT.to(device), lr=0.01, amsgrad=True) for _ in range(2))
    second = optimizer_of(stepped(first, GRADIENTS[:3]))
    second.load_state_dict(reloaded(first.state_dict()))
    assert same(stepped(second, GRADIENTS[3:]), stepped(whole, GRADIENTS))

    theirs = optimizer_of(WEIGHT.float().to(device), torch.optim.AdamW, lr=0.01)
    ours = optimizer_of(stepped(theirs, GRADIENTS[:3]))
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(stepped(ours, GRADIENTS[3:]), stepped(theirs, GRADIENTS[3:]))


def small_model():
    model = torch.nn.Linear(5, 3)
    model.load_state_dict({"weight": bell(1, 3, 5), "bias": bell(2, 3)})
    model.weight.data = model.weight.data.bfloat16()
    groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0}]
    return model, sb.optim.AdamW(groups, lr=0.01)


def take_steps(model, optimizer, steps):
    for step in steps:
        for parameter in model.parameters():
            parameter.grad = bell(10 + step, *parameter.shape).to(parameter.dtype)
        optimizer.step()


def test_state_of_version_1_resumes():
    """The file has the small model and its optimizer after two steps."""
    saved = torch.load(ROOT / "tests/data/adamw-1.pt")
    (model, optimizer), (wanted, unbroken) = small_model(), small_model()
    model.load_state_dict(saved["model"])
    optimizer.load_full_state_dict(model, saved["optimizer"])
    take_steps(model, optimizer, range(2, 5))
    take_steps(wanted, unbroken, range(5))
    assert all(map(same, model.state_dict().values(), wanted.state_dict().values()))
    assert same(optimizer.state[model.weight]["master"], unbroken.state[wanted.weight]["master"])


def test_what_does_not_fit_is_refused_and_changes_nothing():
    model, optimizer = small_model()
    take_steps(model, optimizer, [0])
    state, before = optimizer.full_state_dict(model), copy.deepcopy(model.state_dict())

    def load(change):
        change(changed := copy.deepcopy(state))
        optimizer.load_full_state_dict(model, changed)

    def step_with_a_sparse_gradient():
        model.bias.grad = model.bias.grad.to_sparse()
        optimizer.step()

    wide = {"master": torch.ones(3, 6)}
    for words, call in {
        "has version 2": lambda: load(lambda s: s.update(version=2)),
        "not a full_state_dict": lambda: optimizer.load_full_state_dict(
            model, optimizer.state_dict()
        ),
        "use load_full_state_dict": lambda: optimizer.load_state_dict(state),
        "optimizer has 'bias' in group 1": lambda: load(lambda s: s["param_groups"].pop()),
        r"weight has shape \[3, 6\]": lambda: load(lambda s: s["state"]["weight"].update(wide)),
        "master would be lost": lambda: load(
            lambda s: s["state"]["bias"].update(master=model.bias)
        ),
        "not the model's": lambda: optimizer.full_state_dict(small_model()[0]),
        "To change the layout": lambda: sb.optim.AdamW(
            [{"params": [model.bias]}, {"params": [model.weight]}]
        ).load_state_dict(optimizer.state_dict()),
        "capturable": lambda: sb.optim.AdamW(model.parameters(), capturable=True),
        "expected dense": step_with_a_sparse_gradient,
    }.items():
        with pytest.raises(RuntimeError, match=f"AdamW: .*{words}"):
            call()
    assert all(map(same, model.state_dict().values(), before.values()))
    torch.testing.assert_close(
        optimizer.full_state_dict(model)["state"], state["state"], atol=0, rtol=0
    )
