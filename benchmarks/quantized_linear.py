"""Times FP8 `sb.linear` beside `torch._scaled_mm`, and MXFP8 beside bf16 cuBLAS.

The shapes are gpu_linear.py's. Writes every timing to quantized_linear.json.
"""

import json
from functools import partial

import torch
import torch.nn.functional as F
from gpu_linear import ROTATED_BYTES, parse_arguments, time_layers
from linear_report import table
from timing import Call, gpu_microseconds

import samebits as sb

BASELINES = {
    "row scales": "_scaled_mm",
    "block scales": "_scaled_mm",
    "plain x, row scales": "_scaled_mm",
    "plain x, block scales": "_scaled_mm",
    "MXFP8": "cuBLAS bf16",
    "plain x, MXFP8": "cuBLAS bf16",
}
BANDS = [(1, 64), (65, 1023), (1024, 8192), (2048, 8192)]


def scaled_mm(x: sb.Quantized, weight: sb.Quantized) -> torch.Tensor:
    return torch._scaled_mm(
        x.data, weight.data.T, x.scale, weight.scale.T, out_dtype=x.dtype, use_fast_accum=False
    )


class Layer:
    """Copies of a weight in each format, which a candidate takes in turn."""

    def __init__(self, n: int, k: int) -> None:
        copies = max(2, -(-ROTATED_BYTES // (n * k)))
        wide = list(torch.randn(copies, n, k, device="cuda", dtype=torch.bfloat16) / k**0.5)
        self.wide = wide[: max(2, copies // 2)]
        self.weights = {s: [sb.quantize(w, s) for w in wide] for s in ("token", "block", "mxfp8")}

    def measure(self, x: torch.Tensor, rounds: int) -> tuple[dict[str, float], list[str]]:
        def calls(x: torch.Tensor | sb.Quantized, scheme: str) -> list[Call]:
            return [partial(sb.linear, x, weight) for weight in self.weights[scheme]]

        rows = sb.quantize(x, "token")
        candidates = {
            "_scaled_mm": [partial(scaled_mm, rows, weight) for weight in self.weights["token"]],
            "row scales": calls(rows, "token"),
            "block scales": calls(sb.quantize(x, "group"), "block"),
            "plain x, row scales": calls(x, "token"),
            "plain x, block scales": calls(x, "block"),
            "cuBLAS bf16": [partial(F.linear, x, weight) for weight in self.wide],
            "MXFP8": calls(sb.quantize(x, "mxfp8"), "mxfp8"),
            "plain x, MXFP8": calls(x, "mxfp8"),
        }
        return gpu_microseconds(candidates, rounds), []


def main() -> None:
    arguments = parse_arguments(__doc__)
    if not torch.cuda.is_available():
        print("The benchmark of quantized linear needs a GPU.")
        return
    report = time_layers(arguments, lambda n, k: Layer(n, k).measure)
    (arguments.output / "quantized_linear.json").write_text(json.dumps(report, indent=1) + "\n")
    print(f"{report['card']}\nSpeed over the peer: geometric mean (worst shape)")
    print(table(report["shapes"], BASELINES, BANDS))


if __name__ == "__main__":
    main()
