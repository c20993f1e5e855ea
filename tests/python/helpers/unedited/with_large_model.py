"""Measures by how much a rank's own memory grows while Trainer loads and trains a model."""

import threading

import psutil
import torch
import transformers
from cases import FOLDER, RANKS, run_cases, zero_section
from transformers import LlamaForCausalLM, Trainer


class Peak(threading.Thread):
    """Files and the daemon's memory may be mapped, but they are not the rank's own."""

    def __init__(self):
        super().__init__(daemon=True)
        self.start_bytes = self.bytes = self._own_bytes()
        self.is_done = threading.Event()

    def run(self):
        while not self.is_done.wait(0.002):
            self.bytes = max(self.bytes, self._own_bytes())

    @staticmethod
    def _own_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared


def run(case, folder, _):
    limits = {"stage3_prefetch_bucket_size": 1_000_000, "stage3_max_live_parameters": 4_000_000}
    config = {
        "zero_optimization": zero_section(case["stage"]) | limits,
        "train_micro_batch_size_per_gpu": "auto",
    }
    arguments = transformers.TrainingArguments(
        str(folder), deepspeed=config, max_steps=1, save_strategy="no", optim="sgd"
    )
    rows = [{"input_ids": [4, 5, 6], "labels": [4, 5, 6]}] * 2
    (peak := Peak()).start()
    model = LlamaForCausalLM.from_pretrained(FOLDER / "base", **case.get("options", {}))
    if case.get("trains", True):
        Trainer(model, arguments, train_dataset=rows).train()
    peak.is_done.set()
    growth = [None] * RANKS
    torch.distributed.all_gather_object(growth, peak.bytes - peak.start_bytes)
    print("The ranks grew by", growth)
    return {"growth": growth}


run_cases(run)
