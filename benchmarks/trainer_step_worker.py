"""One trainer of trainer_step.py. It is written for DeepSpeed, and never imports zerod."""

import json
import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from accelerate.state import DistributedType, PartialState

WARM_UP_STEPS = 2
# Without a GPU, accelerate would take each rank for the only one.
PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())

    @property
    def step_s(self) -> float:
        return median(after - before for before, after in pairwise(self.times[WARM_UP_STEPS:]))


def make_arguments(options: dict[str, int], folder: str) -> Any:
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 40_000_000)
    config = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    return transformers.TrainingArguments(
        folder,
        deepspeed=config | {"zero_optimization": {"stage": options["stage"], **buckets}},
        max_steps=options["steps"],
        per_device_train_batch_size=2,
        logging_steps=5,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def make_model(options: dict[str, int]) -> Any:
    """It is made before Trainer's arguments, so that every system starts from the same weights."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=options["width"],
        intermediate_size=options["width"] * 11 // 4,
        num_hidden_layers=options["layers"],
        num_attention_heads=4,
        vocab_size=4000,
    )
    return transformers.LlamaForCausalLM(config)


def main(system: str, options: dict[str, int], folder: str) -> None:
    model, clock, loss = make_model(options), Clock(), None
    tokens = torch.arange(1000)[:, None] + torch.arange(64)
    if system == "compute":
        for _ in range(options["steps"]):
            model(input_ids=tokens[:2], labels=tokens[:2]).loss.backward()
            model.zero_grad()
            clock.on_step_end()
    else:
        rows = [{"input_ids": row, "labels": row} for row in tokens]
        arguments = make_arguments(options, folder)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[clock])
        loss = trainer.train().training_loss
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()  # Otherwise its threads may abort the exit.
    result = json.dumps({"step_s": clock.step_s, "loss": loss})
    Path(folder, f"{os.environ['RANK']}.json").write_text(result)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3])
