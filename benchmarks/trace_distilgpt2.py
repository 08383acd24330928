"""Trace distilgpt2, healthy and with faults planted deep inside. Needs transformers, and downloads the model.

python benchmarks/trace_distilgpt2.py
"""

import inspect
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer  # type: ignore[import-not-found, unused-ignore]

import nanlab

MODEL = "distilbert/distilgpt2"
TEXTS = ["Backward computes on every element, including those that were masked out.", "A zero cannot cancel it."]
PATH, ELEMENT = "transformer.h.3.mlp.act", (0, 5, 1234)


class Planted(nn.Module):
    """An activation followed by a root, whose argument is 1 everywhere but at one element."""

    def __init__(self, activation: nn.Module, bad: float) -> None:
        super().__init__()
        self.activation, self.bad = activation, bad

    def forward(self, x: Tensor) -> Tensor:
        offset = torch.ones_like(x)
        offset[ELEMENT] = self.bad
        return self.activation(x) * (x - x.detach() + offset).sqrt()


def timed(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def main() -> int:
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    source, start = inspect.getsourcelines(Planted.forward)
    line = start + len(source) - 1

    rows, reports = [], []
    for attention in ("eager", "sdpa"):
        model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=attention).train()
        activation = model.get_submodule(PATH)

        def loss(batch: dict[str, Tensor], model: nn.Module = model) -> Tensor:
            return model(**batch).loss

        for case, bad, phase in (("healthy", None, ""), ("sqrt(0)", 0.0, "backward"), ("sqrt(-1)", -1.0, "forward")):
            model.set_submodule(PATH, activation if bad is None else Planted(activation, bad))
            result = nanlab.trace(loss, batch)
            found = [(f.site.module, f.site.line, f.index, f.phase) for f in result.findings]
            right = found == ([] if bad is None else [(PATH, line, ELEMENT, phase)])
            ratio = timed(lambda: nanlab.trace(loss, batch)) / timed(lambda: loss(batch).backward())
            model.zero_grad()
            rows.append((attention, case, result.op_count, ratio, right))
            reports.append(result.report())

    print("| Attention | Case | Operations | Time over a plain step | Verdict |\n|---|---|---|---|---|")
    for attention, case, ops, ratio, right in rows:
        verdict = "quiet" if case == "healthy" else "module, line and element right"
        print(f"| {attention} | {case} | {ops} | {ratio:.2f} | {verdict if right else 'MISSED'} |")
    print("\n```", "\n\n".join(reports[:3]), "```", sep="\n")
    return int(not all(row[-1] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
