"""One row goes through a plain PyTorch model alone, and then with other rows beside it."""

import argparse

import torch

import samebits as sb

BATCHES = (2, 16, 64, 256)


def describe(model: torch.nn.Module, x: torch.Tensor) -> str:
    alone = model(x[:1])[0]
    changed = {rows: int((model(x[:rows])[0] != alone).sum()) for rows in BATCHES}
    if not any(changed.values()):
        return "the same bits in every batch"
    counts = ", ".join(f"{count} in a batch of {rows}" for rows, count in changed.items())
    return f"of the row's {len(alone)} values, these differ: {counts}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(8192, 1280),
        torch.nn.RMSNorm(1280),
        torch.nn.Linear(1280, 1000),
    ).to(device, torch.bfloat16)
    x = torch.randn(max(BATCHES), 8192).to(device, torch.bfloat16)

    print("stock PyTorch:", describe(model, x))
    with sb.mode():
        print("sb.mode():    ", describe(model, x))


if __name__ == "__main__":
    main()
