"""Tokens a second in SGLang, on the models and the work of vllm_engine.py.

It runs on samebits if SAMEBITS_SHARDS is set, and is otherwise stock SGLang. The settings are
SGLang's defaults, but for the radix cache. It needs `pip install '.[sglang]'`.
"""

import argparse
import tempfile
from functools import partial
from typing import Any

import sglang
from serving import MODELS, WORK, save_config, speed


def start(folder: str, **options: Any) -> Any:
    return sglang.Engine(
        model_path=folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        disable_radix_cache=True,
        **options,
    )


def generate(engine: Any, prompts: list[list[int]], new_tokens: int, top_p: float) -> float:
    settings = {"max_new_tokens": new_tokens, "top_p": top_p, "ignore_eos": True}
    answers = engine.generate(None, settings, prompts, return_logprob=True)
    return float(answers[0]["meta_info"]["output_token_logprobs"][-1][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="dense")
    with tempfile.TemporaryDirectory() as folder:
        save_config(folder, parser.parse_args().model)
        engine = start(folder)
        for name, work in WORK.items():
            print(f"{name:30}{speed(partial(generate, engine), work):12,.0f}", flush=True)
        engine.shutdown()


if __name__ == "__main__":
    main()
