import contextlib
import copy
import functools
import threading

import torch
import transformers
from support import values

import samebits as sb

_building = threading.Lock()
VOCABULARY = 300
# Between them: tied and untied heads, biases, several head sizes, both types, three kinds of RoPE,
# and fewer heads of keys than ranks. The caps are low enough to matter.
WINDOW = 24
_GEMMA = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 56,
    "attn_implementation": "eager",  # the others may leave out the cap
}
DENSE = {
    "gemma2": {
        **_GEMMA,
        "num_key_value_heads": 2,
        "head_dim": 80,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {
        **_GEMMA,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "nemotron": {"num_key_value_heads": 4, "head_dim": 48, "mlp_bias": True},
    "phi3": {
        "num_key_value_heads": 2,
        "head_dim": 96,
        "partial_rotary_factor": 0.75,
        "sliding_window": WINDOW,
    },
    "llama": {
        "num_key_value_heads": 4,
        "head_dim": 128,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {"num_key_value_heads": 2, "head_dim": 64, "sliding_window": WINDOW},
    "smollm3": {"num_key_value_heads": 4, "hidden_size": 256, "no_rope_layer_interval": 2},
    "qwen2": {"num_key_value_heads": 1, "hidden_size": 256, "tie_word_embeddings": True},
    "qwen3": {
        "num_key_value_heads": 2,
        "head_dim": 64,
        "dtype": torch.float16,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    },
}
_SPARSE = {"num_key_value_heads": 2, "head_dim": 32, "num_experts_per_tok": 3}
SPARSE = {
    "glm4_moe": {
        **_SPARSE,
        "n_routed_experts": 12,
        "moe_intermediate_size": 32,
        "n_shared_experts": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "gpt_oss": {
        **_SPARSE,
        "num_local_experts": 8,
        "intermediate_size": 64,
        "num_attention_heads": 16,  # or the error of the sinks' gradient is that of four numbers
        "head_dim": 16,
        "max_position_embeddings": 131072,
        "sliding_window": WINDOW,
        "attn_implementation": "eager",
    },
    "mixtral": {**_SPARSE, "num_local_experts": 8, "intermediate_size": 48, "dtype": torch.float16},
    "qwen2_moe": {
        **_SPARSE,
        "num_experts": 12,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 96,
        "mlp_only_layers": [0],
    },
    "qwen3_moe": {
        **_SPARSE,
        "num_experts": 16,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
    },
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 16,  # or the error of a gate's gradient is that of a few numbers
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_HYBRID_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 32,
}
HYBRID = {
    "qwen3_5_text": {**_HYBRID, "head_dim": 256, "linear_key_head_dim": 128},
    "qwen3_5_moe_text": {**_HYBRID, **_HYBRID_EXPERTS, "linear_conv_kernel_dim": 3},
    "qwen3_next": {
        **_HYBRID,
        **_HYBRID_EXPERTS,
        "layer_types": ["full_attention", "linear_attention"],
        "mlp_only_layers": [0],
    },
}
FAMILIES = DENSE | SPARSE | HYBRID
_ROUTERS = ("mlp.gate.weight", "mlp.router.weight", "mlp.router.bias", "e_score_correction_bias")
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 4,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}


def stock(family, seed=0, **changes):
    """Two layers, with no parameter left at 0 or 1. "gemma3", "qwen3_5" and "qwen3_5_moe" are
    multimodal."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
        "dtype": torch.bfloat16,
    }
    kind = transformers.AutoModelForCausalLM
    if family == "gemma3":
        text = stock("gemma3_text", **changes).config
        settings = {"text_config": text, "vision_config": dict(_VISION), "dtype": text.dtype}
        settings |= {"mm_tokens_per_image": 1, "image_token_index": VOCABULARY}
    elif f"{family}_text" in HYBRID:
        text = stock(f"{family}_text", **changes).config
        settings = {"text_config": text, "vision_config": dict(_QWEN_VISION), "dtype": text.dtype}
        kind = transformers.AutoModelForImageTextToText
    else:
        settings |= copy.deepcopy(FAMILIES.get(family, {})) | changes
    with _building:  # which sets the default dtype of the whole process meanwhile
        model = kind.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for i, (name, parameter) in enumerate(sorted(model.named_parameters())):
            drawn = values(parameter.shape, torch.float32, seed=100 * seed + i)
            parameter.copy_(1 + drawn / 8 if "norm" in name else drawn / 10)
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):  # from a memory of hundreds of tokens to one of one
                tensor.copy_(torch.linspace(-5, 0, len(tensor), dtype=torch.float32).roll(seed))
            if name.endswith("e_score_correction_bias"):
                tensor.copy_(values(tensor.shape, torch.float32, seed=seed) / 10)
            if name.endswith(_ROUTERS):  # each expert ties with one on another rank
                tensor[len(tensor) // 2 :] = tensor[: len(tensor) // 2]
    return model.eval()


def with_longrope(**changes):
    """Its short factors are for 35 positions."""
    factors = {"short_factor": [1.1] * 12, "long_factor": [1.0 + i for i in range(12)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    lengths = {"original_max_position_embeddings": 35, "sliding_window": None}
    return stock("phi3", head_dim=32, rope_parameters=rope, **lengths, **changes)


@contextlib.contextmanager
def choices_of(model):
    """Gives a list, to which each of the model's routers adds what it chooses."""
    found = []
    routers = [m for m in model.modules() if type(m).__name__.endswith("Router")]
    with contextlib.ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_hook(lambda _, __, y: found.append(y[2])))
        yield found


def routed_as(model, choices):
    """Has a stock model's routers choose those experts, and weigh them as they otherwise would."""

    def choose(router, _, result):
        logits, weights, _ = result
        chosen = choices[routers.index(router)].to(logits.device)
        is_glm = hasattr(router, "e_score_correction_bias")
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        scores = (wide.sigmoid() if is_glm else wide.softmax(-1)).gather(1, chosen)
        if getattr(router, "norm_topk_prob", True):
            scores = scores / scores.sum(-1, keepdim=True)
        scores = scores * getattr(router, "routed_scaling_factor", 1)
        if logits.dtype == torch.float64:  # this is the router's own formula
            is_own = (chosen.sort().values == result[2].sort().values).all(1)
            assert is_own.any()
            assert torch.allclose(*(w[is_own].sort().values.float() for w in (scores, weights)))
        return logits, scores.to(weights.dtype), chosen

    routers = [m for m in model.modules() if type(m).__name__.endswith("Router")]
    for router in routers:
        router.register_forward_hook(choose)
    if routers:
        model.set_experts_implementation("eager")  # the others have no float64
    return model


def converted(family, device="cpu", **changes):
    return sb.transformers.convert(stock(family, **changes), shards=4).to(device)


def on_ranks(model, world_size, device, body, shards=4):
    """body(g, this rank's converted copy)"""
    copies = [copy.deepcopy(model) for _ in range(world_size)]

    def run(g):
        return body(g, sb.transformers.convert(copies[g.rank], g, shards=shards))

    return sb.launch(run, world_size, device=device, timeout=100.0)


def tokens(length, seed=0):
    return torch.randint(1, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed))


ROWS = [tokens(length, seed) for seed, length in enumerate((140, 9, 33))]


@functools.cache
@torch.no_grad()
def expected(family):
    """Each of ROWS' logits: alone, in one pass, on one rank and on the CPU."""
    model = converted(family)
    return [model(row[None]).logits[0] for row in ROWS]


def batch_of(rows, side, device):
    """The tokens, and the mask."""
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(device)
    return ids, (ids != 0).long()
