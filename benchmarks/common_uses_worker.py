"""One trainer of one run of common_uses.py, which starts it under torchrun.

Usage: common_uses_worker.py SYSTEM OPTIONS_JSON RESULT_DIR
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from process_tree import peak_resident_bytes
from training_step_worker import (
    ADAMW,
    CLIP,
    WARM_UP_STEPS,
    batches_of,
    engine_config,
    loss_of,
    process_group,
)

NEW_TOKENS = 16
SHAPES = {
    # This one has 135M parameters.
    "wide": {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536},
    "narrow": {"num_hidden_layers": 60, "hidden_size": 144, "intermediate_size": 768},
}
VOCABULARIES = {"wide": 49_152, "narrow": 4096}


@dataclass(frozen=True)
class Options:
    shape: str = "wide"
    bf16: bool = True
    lora: bool = False
    stage: int = 2
    team: str = "none"
    micro_batches: int = 1
    threads: int = 1
    steps: int = 7
    generates: bool = False
    checkpoint: str = ""  # A directory to save to, and then to load from.


# The model to call, and what trains it on one micro-batch, which may be its step's last.
Driver = tuple[Any, Callable[[torch.Tensor, bool], None]]


def make_model(options: Options) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        **SHAPES[options.shape],
        vocab_size=VOCABULARIES[options.shape],
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model: Any = LlamaForCausalLM(config).to(torch.bfloat16 if options.bf16 else torch.float32)
    if options.lora:
        import peft

        adapter = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
    return model.train()


def adamw(model: Any) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, fused=True, **ADAMW)


@contextmanager
def run_compute(model: Any, options: Options) -> Iterator[Driver]:
    def train(loss: torch.Tensor, is_last: bool) -> None:
        loss.backward()
        model.zero_grad()

    yield model, train


@contextmanager
def run_pytorch(model: Any, options: Options) -> Iterator[Driver]:
    optimizer = adamw(model)

    def train(loss: torch.Tensor, is_last: bool) -> None:
        (loss / options.micro_batches).backward()
        if is_last:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
            optimizer.step()
            optimizer.zero_grad()

    yield model, train


def start_engine(library: Any, model: Any, options: Options, **more: Any) -> Driver:
    config = engine_config(stage=options.stage, reduce_bucket_size=40_000_000) | {
        "bf16": {"enabled": options.bf16},
        "gradient_accumulation_steps": options.micro_batches,
    }
    engine, *_ = library.initialize(model=model, optimizer=adamw(model), config=config | more)

    def train(loss: torch.Tensor, is_last: bool) -> None:
        engine.backward(loss)
        engine.step()

    return engine, train


@contextmanager
def run_deepspeed(model: Any, options: Options) -> Iterator[Driver]:
    import deepspeed

    with process_group():
        yield start_engine(deepspeed, model, options)


@contextmanager
def run_zerod(model: Any, options: Options) -> Iterator[Driver]:
    import zerod

    engine, train = start_engine(zerod, model, options, zerod={"team": options.team})
    yield engine, train
    engine.close()


SYSTEMS = {
    "compute": run_compute,
    "pytorch": run_pytorch,
    "deepspeed": run_deepspeed,
    "zerod": run_zerod,
}


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(driver: Driver, model: Any, options: Options, rank: int) -> dict[str, Any]:
    called, train = driver
    batches = batches_of(rank, (WARM_UP_STEPS + options.steps) * options.micro_batches)
    losses = []

    def step(micro_batches: torch.Tensor) -> None:
        for number, tokens in enumerate(micro_batches, 1):
            loss = loss_of(called, tokens)
            train(loss, number == len(micro_batches))
        losses.append(float(loss.detach()))

    times_s = [seconds_of(partial(step, each)) for each in batches.split(options.micro_batches)]
    result: dict[str, Any] = {"step": times_s[WARM_UP_STEPS:], "losses": losses}
    result["memory_bytes"] = peak_resident_bytes()
    if options.generates:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        generate = partial(model.eval().generate, batches[0], use_cache=True, **lengths)
        result["generate"] = [seconds_of(generate) for _ in range(4)][1:]
    if options.checkpoint:
        called.save_checkpoint(options.checkpoint)
        dist.barrier() if dist.is_initialized() else None
        load = partial(called.load_checkpoint, options.checkpoint)
        result["load"] = [seconds_of(load) for _ in range(3)]
    return result


def main() -> None:
    system, settings, result_dir = sys.argv[1:]
    rank, options = int(os.environ["RANK"]), Options(**json.loads(settings))
    torch.set_num_threads(options.threads)
    model = make_model(options)
    with SYSTEMS[system](model, options) as driver:
        result = measure(driver, model, options, rank)
    Path(result_dir, f"{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
