"""`samebits check`, and its stored digests against the reference."""

import re

import pytest
import torch
from fp8_support import dequantized, quantized, quantized_linear
from support import ROOT, assert_refused, bell, command, digest_of

from samebits import reference
from samebits.ops._activations import ACTIVATIONS

DTYPES = {"kBf16": torch.bfloat16, "kFp16": torch.float16, "kFp32": torch.float32}
STORED = (ROOT / "src/cli/stored_cases.inc").read_text()
CASES = [re.findall(r"-?[\w/]+", line) for line in STORED.splitlines() if line.startswith("{")]


def attention_variant(tokens, heads, name=None):
    """The window, and the reference's other options."""
    scores = {"softcap": 3.0, "sinks": (bell(5, heads) * 2.0).float()} if name == "cap" else {}
    return tokens // 2 if name else tokens, scores


def attend(q, k, v, end, window, scores):
    first = max(end - window, 0)
    return reference.attention_and_lse(q, k[first:end], v[first:end], skipped=first, **scores)


def attention_backward(a, tokens, drawn, window, scores):
    """Each row of `a` is a sequence's two heads of queries."""
    size = a.shape[1] // tokens // 2
    q, gradient = (x.view(-1, 2, tokens, size).transpose(1, 2) for x in (a, drawn(4, a.shape[1])))
    k, v = (drawn(seed, tokens * size).view(-1, tokens, size) for seed in (2, 3))
    seen = range(1, tokens + 1)
    lse = [
        attend(q[row, n - 1], k[row], v[row], n, window, scores)[1]
        for row in range(len(a))
        for n in seen
    ]
    rows = [
        reference.attention_backward(*row, seen, window=window, **scores)
        for row in zip(gradient, q, k, v, strict=True)
    ]
    of_q, *others = map(torch.stack, zip(*rows, strict=True))
    return *lse, of_q.transpose(1, 2), *others


def experts(x, seeded, features, shards, variant, goes_back):
    (tokens, width), options = x.shape, {}
    if variant == ["sigmoid"]:
        options = {"scoring": "sigmoid", "bias": (bell(6, 12) / 8).float(), "scale": 2.5}
    weights, chosen = reference.route(seeded(5, (tokens, 12), 0), 3, **options)

    def products(rows, seed, n):
        """Of [tokens, 3, k]."""
        result = rows.new_empty(tokens, 3, n)
        for expert, weight in enumerate(seeded(seed, (12, n, rows.shape[2]), -4)):
            pair = rows[chosen == expert], weight
            is_fp8 = variant == ["group", "block"] and len(pair[0]) > 0
            own = (
                quantized_linear(*map(quantized, pair, variant))
                if is_fp8
                else reference.linear(*pair)
            )
            result[chosen == expert] = own
        return result

    hidden = reference.silu_mul(products(x[:, None].expand(-1, 3, -1), 2, 2 * features))
    results = products(hidden, 3, width)
    found = [
        weights,
        chosen.view(torch.float32),
        reference.combine(results, chosen, weights, 12, shards),
    ]
    if not goes_back:
        return found
    of_rows, of_weights = reference.combine_backward(seeded(4, x.shape, 0), results, weights)
    pairs = [(of_rows[chosen == expert], hidden[chosen == expert]) for expert in range(12)]
    return (
        *found,
        *(g for g, _ in pairs),
        of_weights,
        *(reference.linear(g.T, h.T) for g, h in pairs),
    )


def delta_net(seeded, sequences, tokens, size, exponent, goes_back):
    weight = seeded(2, (2 * size + 80, 4), -1)
    options = {"normalize": True, "gates": ((bell(5, 2) - 3).float(), bell(6, 2).float())}

    def of_sequence(x, decay, beta):
        mixed = reference.short_convolution(x, weight)[0]
        q, k, v = mixed.split([size, size, 80], 1)
        inputs = q[:, None], k[:, None], v.view(-1, 2, 40), decay.float(), beta.float()
        if not goes_back:
            return reference.gated_delta_rule(*inputs, **options)[::-1]
        of_inputs = reference.gated_delta_rule_backward(inputs[2], *inputs, **options)[:5]
        return *of_inputs, reference.short_convolution_backward(mixed, x, weight)[0]

    x = seeded(1, (sequences, tokens, len(weight)), exponent)
    found = map(of_sequence, x, *(seeded(seed, (sequences, tokens, 2), 0) for seed in (3, 4)))
    return map(torch.stack, zip(*found, strict=True))


def expected_digest(op, dtype, m, n, k, shards, exponent):
    def seeded(seed, shape, exponent, offset=0.0):
        return (offset + bell(seed, *shape) * 2.0**exponent).to(dtype)

    op, *schemes = ("quantize/token" if op == "quantize" else op).split("/")
    a = seeded(1, (m, k), exponent)
    if op in ("linear", "addmm"):
        b, bias = seeded(2, (n, k), -3), seeded(3, (n,), exponent - 3)
        if schemes:
            x, w = map(quantized, (a, b), schemes)
            return digest_of(quantized_linear(x, w, bias, shards, dtype))
        if op == "linear":
            return digest_of(reference.linear(a, b, bias, shards))
        return digest_of(reference.addmm(bias, a, b, beta=-1.7, alpha=0.3))
    if op.startswith("experts"):
        return digest_of(*experts(a, seeded, n, shards, schemes, op != "experts"))
    if op.startswith("delta_net"):
        return digest_of(*delta_net(seeded, m, n, k, exponent, op != "delta_net"))
    if op == "attention":
        keys, values = (seeded(seed, (n, k), 0) for seed in (2, 3))
        ends = range(n - m + 1, n + 1)
        rows = zip(a.split(1), ends, strict=True)
        variant = attention_variant(n, 1, *schemes)
        return digest_of(*(attend(q, keys, values, end, *variant)[0] for q, end in rows))
    if op == "attention_backward":
        variant = attention_variant(n, 2, *schemes)
        found = attention_backward(a, n, lambda seed, width: seeded(seed, (m, width), 0), *variant)
        return digest_of(*found)
    if op.startswith("logprobs"):
        tokens = torch.arange(m) * n
        own, entropies = reference.logprobs(a, tokens, 0.7)
        of_logits = reference.logprobs_backward([entropies, own], a, tokens, 0.7).to(dtype)
        return digest_of(entropies, own, *[of_logits] * (op != "logprobs"))
    if op == "embedding_backward":
        return digest_of(reference.embedding_backward(a, torch.arange(m) // n, m))
    op, norm = op.replace("_1p", ""), {"eps": 1e-6, "zero_centered": "_1p" in op}
    if op.endswith("norm_backward"):
        gradient, weight = seeded(4, (m, k), 0), seeded(3, (k,), -3, 1.0)
        both = getattr(reference, op)(gradient, a, weight, of_total=seeded(2, (m, k), -3), **norm)
        return digest_of(*both[: 1 + n])
    if op == "softcap_backward":
        return digest_of(reference.softcap_backward(seeded(4, (m, k), 0), a, 30))
    if op.endswith("_backward"):
        width = getattr(reference, op.removesuffix("_backward"))(a).shape[1]
        return digest_of(getattr(reference, op)(seeded(4, (m, width), 0), a))
    if op == "rope":
        frequencies = (bell(2, k // 2) / 4).float()
        return digest_of(reference.rope(a[:, None], torch.arange(m) * n, frequencies))
    if op == "sample":
        filters = (n, 0.6, 0.01) if n else ()
        drawn = [reference.sample(row, -i, i, 0.7, *filters) for i, row in enumerate(a)]
        tokens, logprobs = zip(*drawn, strict=True)
        return digest_of(torch.tensor(tokens).view(torch.float32), torch.stack(logprobs))
    if op == "dequantize":
        return digest_of(dequantized(quantized(a, *schemes), dtype))
    weight, bias, residual = seeded(3, (k,), -3, 1.0), seeded(5, (k,), -3), seeded(2, (m, k), -3)
    y, *others = {
        **dict.fromkeys(ACTIVATIONS, lambda: [getattr(reference, op)(a)]),
        "rms_norm": lambda: [reference.rms_norm(a, weight, **norm)],
        "add_rms_norm": lambda: reference.add_rms_norm(a, residual, weight, **norm),
        "layer_norm": lambda: [reference.layer_norm(a, weight, bias, **norm)],
        "add_layer_norm": lambda: reference.add_layer_norm(a, residual, weight, bias, **norm),
        "softcap": lambda: [reference.softcap(a, 30)],
        "softmax": lambda: [reference.softmax(a)],
        "log_softmax": lambda: [reference.log_softmax(a)],
        "sum": lambda: [reference.row_sum(a).to(dtype)],
        "mean": lambda: [reference.row_mean(a).to(dtype)],
        "quantize": lambda: [a],
    }[op]()
    if not schemes:
        return digest_of(y, *others)
    q = quantized(y, *schemes)
    return digest_of(q.data, *([] if q.scheme == "static" else [q.scale]), *others)


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(case[:-1]))
def test_stored_digest_is_the_references(case):
    op, dtype, *sizes, digest = case
    assert expected_digest(op, DTYPES[dtype], *map(int, sizes)) == digest


def test_every_activation_has_a_stored_digest():
    assert {*ACTIVATIONS, *(f"{name}_backward" for name in ACTIVATIONS)} <= {c[0] for c in CASES}


def test_stored_digest_of_training_is_the_references():
    rows = [bell(2 + i, n, 264).bfloat16() for i, n in enumerate((70, 1, 200, 33, 64))]
    first, gradients = (bell(1, 144 * 265) / 32).bfloat16(), []
    weights = first
    for _ in range(3):
        weight, bias = weights[:-144].view(144, 264), weights[-144:]
        results = [reference.linear(x, weight, bias) for x in rows]
        terms = (reference.chain(y.T, x.T) for x, y in zip(rows, results, strict=True))
        sums = reference.exact_sum(terms).flatten(), reference.exact_sum(torch.cat(results).float())
        gradients.append(torch.cat(sums).bfloat16())
        weights = reference.adamw(first, gradients, lr=2**-7).bfloat16()
    assert weights.isfinite().all()
    assert f'kTrainedDigest = "{digest_of(weights)}"' in (ROOT / "src/cli/laws.cpp").read_text()


def test_check_prints_a_line_for_each_law(device):
    result = command("check", "--device", device)
    assert (result.returncode, result.stderr) == (0, "")
    names = ["batch", "rank", "split", "fusion", "device", "release", "training"]
    for number, (name, line) in enumerate(zip(names, result.stdout.splitlines(), strict=True), 1):
        assert re.match(rf"law {number} {name} +holds on {device}.*\([1-9]\d* comparisons\)$", line)
    assert f"({len(CASES) + 2} comparisons)" in result.stdout.splitlines()[5]


@pytest.mark.gpu
def test_portable_kernels_give_the_stored_digests():
    result = command("check", "--device", "cuda", env={"SAMEBITS_PORTABLE": "1"})
    *laws, left_out = result.stdout.splitlines()
    assert (result.returncode, [" holds on cuda" in law for law in laws]) == (0, [True] * 7)
    fp8 = [op for op, *_ in CASES if re.match("linear/(?!.*mxfp8)|experts/group", op)]
    assert f"({len(CASES) - len(fp8) + 2} comparisons)" in laws[5]
    assert left_out == "not tried on cuda:0: FP8 products, which need a Hopper GPU"
    assert_refused(command("info", env={"SAMEBITS_PORTABLE": "yes"}), "has to be 0 or 1")


def test_check_refuses_a_gpu_that_is_not_there():
    assert_refused(command("check", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}), "no GPU")
