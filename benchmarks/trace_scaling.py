"""Check that the time of a trace grows linearly with the number of operations, on an unrolled RNN.

python benchmarks/trace_scaling.py
"""

import sys
import time

import torch
from torch import Tensor

import nanlab

SMALL, LARGE = 2_000, 20_000
LIMIT = 1.5  # for the time per operation, large over small; quadratic growth would give 10


def unrolled(weight: Tensor, state: Tensor, ops: int, fault: str) -> Tensor:
    if fault == "NaN in the first step":
        state = (state - 2).log()
    total = torch.zeros(())
    for _ in range(ops // 5):
        state = (state @ weight).tanh()
        total = total + (state.sum() * 0).sqrt() if fault == "a fault in every step" else total + state.sum().sin()
    return total


def seconds_per_op(ops: int, fault: str) -> float:
    weight, state = torch.eye(8, requires_grad=True), torch.rand(2, 8)
    start = time.process_time()
    result = nanlab.trace(unrolled, weight, state, ops, fault)
    taken = time.process_time() - start
    assert len(result.findings) == (fault != "healthy")
    return taken / result.op_count


def main() -> int:
    torch.set_num_threads(1)
    print(f"| Case | µs per op at {SMALL:,} | At {LARGE:,} | Ratio | Target | |\n|---|---|---|---|---|---|")
    missed = False
    for fault in ("healthy", "NaN in the first step", "a fault in every step"):
        rounds = [[seconds_per_op(ops, fault) for ops in (SMALL, LARGE)] for _ in range(3)]
        small, large = (sorted(times)[1] for times in zip(*rounds, strict=True))
        missed |= large / small > LIMIT
        verdict = "MISSED" if large / small > LIMIT else "met"
        print(f"| {fault} | {small * 1e6:.0f} | {large * 1e6:.0f} | {large / small:.2f} | {LIMIT} | {verdict} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
