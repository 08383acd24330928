"""Compare the peak memory of a trace with that of a plain step, on transformers. Linux only.

    python benchmarks/trace_memory.py

Each figure comes from a fresh process, and leaves out what was in use before the step: torch and the weights.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import nanlab

LIMIT = 2.0
WIDTH, HEADS, LENGTH, LAYERS = 128, 4, 256, 4


class Block(nn.Module):
    """Attention written out, with a -inf mask: most of its temporaries are never saved for backward."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        weights = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1)
        x = x + (weights @ v).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(model_name: str, fault: str, runner: str) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    built_in = model_name == "nn.TransformerEncoderLayer"
    layers = nn.ModuleList(
        nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True) if built_in else Block()
        for _ in range(LAYERS)
    )

    def loss(x: Tensor) -> Tensor:
        for n, layer in enumerate(layers):
            x = checkpoint(layer, x, use_reentrant=False) if "checkpointed" in model_name else layer(x)
            x = x.log() if fault == "NaN" and n == 0 else x
        return x.square().mean()

    def run(batch: Tensor) -> None:
        layers.zero_grad()
        if runner == "plain":
            loss(batch).backward()
        else:
            assert nanlab.trace(loss, batch).ok == (fault == "healthy")

    run(torch.randn(1, LENGTH, WIDTH))  # loads the kernels
    layers.zero_grad()
    batch = torch.randn(16, LENGTH, WIDTH)
    before = megabytes("VmRSS")
    run(batch)
    return megabytes("VmHWM") - before


def in_fresh_process(*case: str) -> float:
    # With this, malloc returns each freed tensor to the system, so that resident memory is memory in use.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    return float(subprocess.check_output([sys.executable, __file__, *case], env=environment))


def main() -> int:
    print("| Model | Case | Plain step (MB) | trace (MB) | Ratio | Target | |\n|---|---|---|---|---|---|---|")
    missed = False
    for model in ("nn.TransformerEncoderLayer", "written out", "written out and checkpointed"):
        for fault in ("healthy", "NaN"):
            plain, traced = (in_fresh_process(model, fault, runner) for runner in ("plain", "trace"))
            missed |= traced / plain > LIMIT
            verdict = "MISSED" if traced / plain > LIMIT else "met"
            print(f"| {model} | {fault} | {plain:.0f} | {traced:.0f} | {traced / plain:.2f} | {LIMIT} | {verdict} |")
    return int(missed)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(measure(*sys.argv[1:]))
    else:
        sys.exit(main())
