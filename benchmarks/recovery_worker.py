"""One trainer of recovery.py.

Usage: recovery_worker.py SYSTEM OPTIONS_JSON RESULT_DIR
"""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch

from training_step_worker import (
    ADAMW,
    batches_of,
    engine_config,
    engine_step,
    loss_of,
    model_and_batches,
    process_group,
)

FATAL_STEP = 5
STEPS = 10
RANK = int(os.environ["RANK"])


def die_in_the_next_backward(model: Any, scratch: Path) -> None:
    def die(_: object) -> None:
        (scratch / "killed_at").write_text(str(time.time()))
        signal.raise_signal(signal.SIGKILL)

    blocks = model.transformer.h
    blocks[len(blocks) // 2].ln_1.weight.register_hook(die)


def run_zerod(model: Any, _: torch.Tensor, scratch: Path) -> dict[str, Any]:
    import zerod

    config = engine_config(stage=2) | {"optimizer": {"type": "AdamW", "params": ADAMW}}
    data = batches_of(0, 2 * STEPS).squeeze(1)
    engine, _optimizer, loader, _scheduler = zerod.initialize(
        model=model, training_data=data, config=config
    )
    assert loader is not None
    attempts, began_at = [], time.time()
    for tokens in loader.until(STEPS):
        if RANK == 1 and engine.global_steps == FATAL_STEP:
            die_in_the_next_backward(model, scratch)
        engine.backward(loss_of(engine, tokens))
        computed_at = time.time()
        if (result := engine.step()) is not None:
            now = time.time()
            times = {"began_at": began_at, "took_s": now - began_at, "in_step_s": now - computed_at}
            attempts.append({"outcome": result.outcome, **times})
            began_at = now
    return {"attempts": attempts}


def run_deepspeed(model: Any, batches: torch.Tensor, scratch: Path) -> dict[str, Any]:
    import deepspeed

    config = engine_config(stage=2, reduce_bucket_size=40_000_000, allgather_bucket_size=40_000_000)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    with process_group():
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            engine_step(engine, batches[0])
            engine.save_checkpoint(scratch / "checkpoint")
            if RANK == 1:
                die_in_the_next_backward(model, scratch)
        elif engine.load_checkpoint(scratch / "checkpoint")[0] is None:
            sys.exit("DeepSpeed found no checkpoint")
        began_at = time.time()
        engine_step(engine, batches[1])
    return {"began_again_at": began_at}


def main() -> None:
    system, options, result_dir = sys.argv[1:]
    scratch = Path(json.loads(options)["scratch"])
    run = {"zerod": run_zerod, "deepspeed": run_deepspeed}[system]
    result = run(*model_and_batches(2), scratch)
    result["killed_at"] = float((scratch / "killed_at").read_text())
    Path(result_dir, f"{RANK}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
