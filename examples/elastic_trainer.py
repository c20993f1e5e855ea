"""One trainer of elastic.py: a small language model that learns Python's own help texts.

It is an ordinary script. Any number of copies may run, start late or be killed.

Usage: elastic_trainer.py STEPS [REPLICAS]
"""

import json
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import zerod

CONTEXT = 16
CONFIG: dict[str, Any] = {
    "train_batch_size": 768,
    "train_micro_batch_size_per_gpu": 128,
    "optimizer": {"type": "AdamW", "params": {"lr": 2e-3}},
    "zero_optimization": {"stage": 2},
    # The address and the job's name come from zerod_ADDRESS and ZEROD_JOB.
    "zerod": {"elastic": True, "deterministic": True, "device": "cpu"},
}


def main() -> None:
    steps = int(sys.argv[1])
    CONFIG["zerod"]["replicas"] = int(sys.argv[2]) if sys.argv[2:] else 1
    torch.set_num_threads(1)
    torch.manual_seed(0)
    text = "".join(topics[name] for name in sorted(topics)).encode("ascii", "replace")
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, 1)
    model = nn.Sequential(
        nn.Embedding(128, 32),
        nn.Flatten(),
        nn.Linear(32 * CONTEXT, 2048),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(2048, 128),
    )
    engine, _, loader, _ = zerod.initialize(model=model, training_data=windows, config=CONFIG)
    assert loader is not None

    losses = []
    for batch in loader.until(steps):
        loss = functional.cross_entropy(engine(batch[:, :-1]), batch[:, -1])
        engine.backward(loss)
        losses.append(loss.item())
        if (result := engine.step()) is not None:
            if result.outcome == "applied":
                line = {"step": result.step, "trainers": result.trainers, "losses": losses}
                print(json.dumps(line), flush=True)
            losses = []


if __name__ == "__main__":
    main()
