"""Fine-tunes GPT-2 with each `zerod.state`, and compares the held-out losses.

The model is in bf16, and trains on Python's manual for 300 steps of two sequences of 64 tokens,
with AdamW at 1e-4, clipping at 1.0 and no dropout. Forward and backward compute in fp32 from the
bf16 weights, since most CPUs multiply bf16 slowly; the gradients are rounded to bf16.
"""

from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import zerod
from trainers import run_on_disk, verdict

MODEL = "openai-community/gpt2"
STEPS, SEQUENCES, TOKENS, HELD_OUT_SEQUENCES = 300, 2, 64, 128


class ComputingInFp32(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(
            MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        weights = {name: each.float() for name, each in self.model.named_parameters()}
        inputs = {"input_ids": tokens, "labels": tokens}
        loss: torch.Tensor = torch.func.functional_call(self.model, weights, (), inputs).loss
        return loss


@torch.no_grad()
def evaluate(model: nn.Module, sequences: torch.Tensor) -> float:
    return float(torch.stack([model(batch) for batch in sequences.split(8)]).mean())


def fine_tune(state: str, training: torch.Tensor, held_out: torch.Tensor) -> float:
    config = {
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "zero_optimization": {"stage": 2},
        "zerod": {"state": state},
    }
    with closing(zerod.initialize(model=ComputingInFp32(), config=config)[0]) as engine:
        training, held_out = training.to(engine.device), held_out.to(engine.device)
        before = evaluate(engine, held_out)
        for batch in training[: STEPS * SEQUENCES].view(STEPS, SEQUENCES, TOKENS):
            engine.backward(engine(batch))
            engine.step()
        after = evaluate(engine, held_out)
    print(f"{state}: the held-out loss falls from {before:.4f} to {after:.4f}", flush=True)
    return after


def main(_: Path) -> None:
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False)
    sequences = torch.tensor(tokens.input_ids).unfold(0, TOKENS, TOKENS)
    sequences = sequences[torch.randperm(len(sequences), generator=torch.manual_seed(0))]
    data = sequences[HELD_OUT_SEQUENCES:], sequences[:HELD_OUT_SEQUENCES]
    exact = fine_tune("fp32", *data)
    for state in ("bf16", "int8"):
        ratio = fine_tune(state, *data) / exact
        verdict(f"{state} against fp32, percent", 100 * abs(ratio - 1), at_most=0.5)


if __name__ == "__main__":
    run_on_disk(__doc__, "no space", ["torch", "transformers", "zerod"], {"quality": main})
