"""Law 7: whole runs give the same weights on any layout."""

import io
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from exact_support import Layout, backward, count_of, sequences
from model_support import stock
from ranks import PROCESSES, arrange
from support import ROOT, bell, digest_of

import samebits as sb
from samebits.nn._slices import Slice, slices_of

SMALL = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
LENGTHS = 21, 2, 17, 9, 5
# Of the weights after ten steps. They never change.
DIGESTS = {
    "qwen2": "1865ca0fd924372d4842bd126a93ae10",
    "qwen3_moe": "e4cd519670bdef69a2f11cfcc394a359",
}


def seeded(family):
    """With the same weights on every machine. The dense one has biases and a tied head."""
    model = stock(family, **SMALL)
    for seed, (name, parameter) in enumerate(sorted(model.named_parameters())):
        parameter.detach().copy_(bell(seed, *parameter.shape) / 16 + ("norm" in name))
    return model.train()


def train(family, layout, device="cpu", peers=None, replicas=None, sliced=False, **resuming):
    """Returns what a checkpoint would have."""
    model = sb.transformers.convert(seeded(family), peers, shards=4).to(device)
    gradients = sb.Gradients(model, replicas, sliced=sliced)
    optimizer = sb.optim.AdamW(gradients.parameters(), lr=2**-8)
    if "saved" in resuming:
        saved = torch.load(io.BytesIO(resuming["saved"]))
        model.load_state_dict(saved["model"])
        optimizer.load_full_state_dict(model, saved["optimizer"])
    for step in resuming.get("steps", range(10)):
        rows = sequences(step, LENGTHS)
        backward(model, layout.batches(rows, replicas), count_of(rows))
        gradients.finish()
        assert sb.clip_grad_norm_(model, 0.25) > 0.25
        optimizer.step()
        optimizer.zero_grad()
    state = sb.transformers.full_state_dict(model), optimizer.full_state_dict(model)
    torch.save(dict(zip(("model", "optimizer"), state, strict=True)), file := io.BytesIO())
    return file.getvalue()


def digests(*checkpoints):
    states = (torch.load(io.BytesIO(saved))["model"] for saved in checkpoints)
    return {digest_of(*(x for _, x in sorted(state.items()))) for state in states}


@pytest.mark.parametrize("family", DIGESTS)
@pytest.mark.parametrize(
    "layout",
    [Layout("right", 1), Layout("left", 3, True), Layout("right", 5), Layout("packed", 5, True)],
    ids=repr,
)
def test_any_batches_give_the_stored_digest(device, family, layout):
    assert digests(train(family, layout, device)) == {DIGESTS[family]}


@pytest.mark.parametrize("family", DIGESTS)
@pytest.mark.parametrize(
    ("role", "ranks", "sliced"),
    [("peers", 2, False), ("peers", 4, False), ("replicas", 2, False), ("replicas", 3, True)],
)
def test_any_ranks_give_the_stored_digest(device, family, role, ranks, sliced):
    def body(g):
        return train(family, Layout("packed", 5), device, sliced=sliced, **{role: g})

    assert digests(*sb.launch(body, ranks, device=device)) == {DIGESTS[family]}


@pytest.mark.parametrize("family", DIGESTS)
def test_run_resumes_on_other_layouts(device, family):
    def on_a_world(g):
        return train(family, Layout("left", 5), device, g, steps=range(3))

    def on_replicas(g):
        return train(
            family, Layout("packed", 3), "cpu", None, g, True, steps=range(3, 7), saved=saved
        )

    def on_another_world(g):
        return train(family, Layout("right", 5), device, g, steps=range(7, 10), saved=saved)

    saved = sb.launch(on_a_world, 4, device=device)[3]
    saved = sb.launch(on_replicas, 3)[2]
    assert digests(*sb.launch(on_another_world, 2, device=device)) == {DIGESTS[family]}


def on_two_replicas_of_two_ranks(g):
    def group_of(members):
        own, _ = dist.new_subgroups_by_enumeration(members)
        return sb.Group(
            own, device=g.device, transport=g.transport, heap_size=1 << 20, timeout=60.0
        )

    with group_of([[0, 1], [2, 3]]) as peers, group_of([[0, 2], [1, 3]]) as replicas:
        place = Layout("packed", 5), g.device, peers, replicas, True
        first = train("qwen2", Layout("left", 5), g.device, steps=range(7))
        saved = train("qwen2", *place, steps=range(7, 9), saved=first)
        return train("qwen2", *place, steps=range(9, 10), saved=saved)


@pytest.mark.parametrize("arrangement", PROCESSES)
def test_replicas_of_a_divided_model_give_the_stored_digest(arrangement):
    with arrange(arrangement, 4) as ranks:
        assert digests(*ranks.run(on_two_replicas_of_two_ranks)) == {DIGESTS["qwen2"]}


def test_slices_suit_any_optimizer_but_not_one_of_the_whole_model():
    def body(g, sliced):
        model, rows = sb.transformers.convert(seeded("qwen2"), shards=4), sequences(0, LENGTHS)
        gradients = sb.Gradients(model, g, sliced=sliced)
        backward(model, Layout().batches(rows, g), count_of(rows))
        gradients.finish()
        sizes = [sum(p.numel() for p in each.parameters()) for each in (gradients, model)]
        assert sizes[0] * (1 + sliced) == sizes[1]
        optimizer = torch.optim.SGD(gradients.parameters(), lr=0.5)
        gradients.close()
        del gradients
        assert sb.clip_grad_norm_(model, 0.25) > 0.25
        optimizer.step()
        if sliced:
            with pytest.raises(RuntimeError, match=r"give the optimizer gradients\.parameters"):
                torch.optim.SGD(model.parameters(), lr=0.5).step()
        digest = digest_of(*model.state_dict().values())
        if sliced:
            gradients = sb.Gradients(model, g, sliced=True)
            model.float()
            with pytest.raises(RuntimeError, match="moved or cast after its slices"):
                gradients.finish()
        return digest

    found = {x for sliced in (False, True) for x in sb.launch(lambda g, s=sliced: body(g, s), 2)}
    assert len(found) == 1
    assert found != {digest_of(*seeded("qwen2").state_dict().values())}


def test_rank_leaves_the_gradients_of_other_threads_slices_alone():
    """PyTorch 2.11 corrupts its memory if one thread reads a `.grad` while another sets it."""
    ours, theirs = (Slice(torch.nn.Parameter(torch.ones(4)), None) for _ in range(2))
    ours.own.grad = torch.ones(4)
    with mock.patch.object(theirs, "own", object()):
        assert slices_of([ours.whole, ours.own]) == [ours, ours]


@pytest.mark.parametrize("family", DIGESTS)
def test_loss_follows_stock_training_for_200_steps(family):
    """Each sequence counts upward from a drawn token, which the model has to learn."""

    def losses(model, optimizer, finish):
        for step in range(200):
            rows = [(row[0] + torch.arange(len(row))) % 64 + 1 for row in sequences(step, [12] * 4)]
            yield backward(model, Layout("right", 4).batches(rows), count_of(rows))
            finish()
            optimizer.step()
            optimizer.zero_grad()

    theirs, ours = seeded(family).float(), sb.transformers.convert(seeded(family), shards=4)
    gradients = sb.Gradients(ours)
    wanted = torch.tensor([*losses(theirs, torch.optim.AdamW(theirs.parameters()), lambda: None)])
    got = torch.tensor([*losses(ours, sb.optim.AdamW(ours.parameters()), gradients.finish)])
    assert wanted[-10:].mean() < wanted[0] / 10
    assert ((got / wanted).view(20, 10).mean(1) - 1).abs().max() < 0.03


def test_example_prints_one_digest_beside_pytorchs_several(model_folder):
    flags = ["--model", model_folder, "--steps=1", "--layers=2"]
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/same_weights.py", *flags], text=True, timeout=600
    )
    theirs, ours = zip(*re.findall(r"(?m)  +(\w{12}|-) +(\w{12})$", printed), strict=True)
    assert (len(ours), len(set(ours))) == (5, 1)
    assert len(set(theirs) - {"-"}) == 3
