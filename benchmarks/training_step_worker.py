"""One trainer of one run of training_step.py, which starts it under torchrun.

Usage: training_step_worker.py SYSTEM OPTIONS_JSON RESULT_DIR
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from process_tree import peak_resident_bytes

WARM_UP_STEPS = 2
TIMED_STEPS = 5
TINY_STEPS = 500
SEQUENCE_TOKENS = 64
# Few enough that the loss falls within a few steps, so that a wrong update shows in it.
DISTINCT_TOKENS = 512
CLIP = 1.0
ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}

# Trains on one batch and returns its loss.
Step = Callable[[torch.Tensor], float]


def loss_of(model: Any, tokens: torch.Tensor) -> Any:
    return model(input_ids=tokens, labels=tokens).loss


def optimizers_for(model: nn.Module, muon: bool) -> list[torch.optim.Optimizer]:
    """Muon takes the blocks' matrices, if it is asked for."""
    is_matrix = {
        each: muon and ".h." in name and each.dim() == 2 for name, each in model.named_parameters()
    }
    adam = torch.optim.AdamW([p for p in is_matrix if not is_matrix[p]], fused=True, **ADAMW)
    matrices = [each for each in is_matrix if is_matrix[each]]
    return [adam, torch.optim.Muon(matrices, lr=ADAMW["lr"])] if muon else [adam]


def pytorch_step(model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> Step:
    def step(tokens: torch.Tensor) -> float:
        loss = loss_of(model, tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return float(loss.detach())

    return step


def engine_step(engine: Any, tokens: torch.Tensor) -> float:
    loss = loss_of(engine, tokens)
    engine.backward(loss)
    engine.step()
    return float(loss.detach())


def engine_config(**zero_optimization: Any) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "zero_optimization": zero_optimization,
    }


@contextmanager
def process_group() -> Iterator[None]:
    dist.init_process_group("gloo")
    yield
    dist.barrier()
    dist.destroy_process_group()


# Each system imports only its own libraries, since they count towards its memory.


@contextmanager
def run_compute(model: Any) -> Iterator[Step]:
    def step(tokens: torch.Tensor) -> float:
        loss = loss_of(model, tokens)
        loss.backward()
        model.zero_grad()
        return float(loss.detach())

    yield step


@contextmanager
def run_ddp(model: Any, bucket_mib: int, muon: bool = False) -> Iterator[Step]:
    with process_group():
        wrapped = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=bucket_mib, gradient_as_bucket_view=True
        )
        yield pytorch_step(wrapped, optimizers_for(model, muon))


@contextmanager
def run_fsdp2(model: Any, reshard: bool) -> Iterator[Step]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with process_group():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
        yield pytorch_step(model, optimizers_for(model, muon=False))


@contextmanager
def run_deepspeed(model: Any, stage: int, bucket: int, **tuning: Any) -> Iterator[Step]:
    import deepspeed

    config = engine_config(
        stage=stage, reduce_bucket_size=bucket, allgather_bucket_size=bucket, **tuning
    )
    # As fast as DeepSpeed's own CPU kernel, and it needs neither a compiler nor offload's copies.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    with process_group():
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        yield partial(engine_step, engine)


@contextmanager
def run_zerod(model: Any, stage: int, settings: dict[str, str], **tuning: Any) -> Iterator[Step]:
    import zerod

    config = engine_config(stage=stage, **tuning) | {
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zerod": settings,
    }
    engine, *_ = zerod.initialize(model=model, model_parameters=model.parameters(), config=config)
    if engine.global_rank == 0 and not psutil.Process().children():
        raise RuntimeError("the daemon is not a child of rank 0, so its memory would not count")
    yield partial(engine_step, engine)
    engine.close()


@contextmanager
def run_plain_loop(model: Any, muon: bool = False) -> Iterator[Step]:
    import zerod

    config = {"zero_optimization": {"stage": 2}}
    optimizers = optimizers_for(model, muon)
    engine, optimizer, *_ = zerod.initialize(
        model=model, optimizer=optimizers if muon else optimizers[0], config=config
    )
    yield pytorch_step(engine, [optimizer])
    engine.close()


SYSTEMS: dict[str, Callable[..., AbstractContextManager[Step]]] = {
    "compute": run_compute,
    "ddp": run_ddp,
    "fsdp2": run_fsdp2,
    "zero1": partial(run_deepspeed, stage=1),
    "zero2": partial(run_deepspeed, stage=2),
    "zero3": partial(run_deepspeed, stage=3),
    "zerod-shm": partial(run_zerod, stage=2, settings={"transport": "shm"}),
    "zerod-plain": run_plain_loop,
    "zerod-grpc": partial(run_zerod, stage=2, settings={"transport": "grpc"}),
    "zerod-team": partial(run_zerod, stage=2, settings={"team": "world"}),
    "zerod3": partial(run_zerod, stage=3, settings={}),
    "zerod3-team": partial(run_zerod, stage=3, settings={"team": "world"}),
}


def batches_of(rank: int, steps: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1 + rank)
    return torch.randint(DISTINCT_TOKENS, (steps, 1, SEQUENCE_TOKENS), generator=generator)


def model_and_batches(steps: int) -> tuple[Any, torch.Tensor]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    return GPT2LMHeadModel(config).train(), batches_of(int(os.environ["RANK"]), steps)


class Tiny(nn.Module):
    """So small that a step is all fixed costs. It is called as GPT-2 is."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        layers = [each for _ in range(3) for each in (nn.Linear(64, 64), nn.Tanh())]
        self.layers = nn.Sequential(*layers)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> Any:
        errors = self.layers(input_ids / DISTINCT_TOKENS) - labels / DISTINCT_TOKENS
        return SimpleNamespace(loss=errors.square().mean())


def building(system: str) -> AbstractContextManager[Any]:
    """DeepSpeed's own zero.Init would gain nothing: its peak comes during a step."""
    if not system.startswith("zerod3"):
        return nullcontext()
    import zerod

    return zerod.zero.Init()


def main() -> None:
    system, options, result_dir = sys.argv[1:]
    rank = int(os.environ["RANK"])
    settings = json.loads(options)
    timed_steps = settings.pop("steps", TIMED_STEPS)
    if settings.pop("tiny", False):
        model, batches = Tiny(), batches_of(rank, TINY_STEPS)
    else:
        with building(system):
            model, batches = model_and_batches(WARM_UP_STEPS + timed_steps)
    losses, times_s = [], []
    with SYSTEMS[system](model, **settings) as step:
        for tokens in batches:
            start = time.perf_counter()
            losses.append(step(tokens))
            times_s.append(time.perf_counter() - start)
        result = {
            "losses": losses,
            "times_s": times_s[WARM_UP_STEPS:],
            "memory_bytes": peak_resident_bytes(),
        }
    Path(result_dir, f"{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
