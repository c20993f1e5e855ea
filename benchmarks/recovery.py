"""What a killed trainer costs: under zerod, and under DeepSpeed, which restarts from a checkpoint.

The workload is that of training_step.py. Rank 1 kills itself in the middle of a backward pass.
DeepSpeed gets its best case: torchrun restarts it at once, and its checkpoint is of the step
before, is in the page cache, and costs nothing to write.
"""

import json
import socket
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from trainers import LAUNCH_TIMEOUT_S, environment, run_on_disk, run_trainers

WORKER = "recovery_worker.py"
TARGET_S = 1


def run_zerod(directory: Path) -> Any:
    """Without torchrun, which would stop the survivor."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    options = json.dumps({"scratch": str(directory)})
    command = [sys.executable, str(Path(__file__).with_name(WORKER)), "zerod", options]
    shared = environment("tuned") | launch | {"WORLD_SIZE": "2"}
    trainers = [
        subprocess.Popen([*command, str(directory)], env=shared | {"RANK": str(rank)})
        for rank in range(2)
    ]
    try:
        if trainers[0].wait(LAUNCH_TIMEOUT_S) != 0:
            sys.exit("the survivor failed")
    finally:
        for trainer in trainers:
            trainer.kill()
            trainer.wait()
    return json.loads((directory / "0.json").read_text())


def compare(directory: Path) -> None:
    ours = run_zerod(directory)
    attempts = ours["attempts"]
    (void,) = (index for index, attempt in enumerate(attempts) if attempt["outcome"] == "void")
    before, (lost, retried, *after) = attempts[2:void], attempts[void:]
    alone_s = median(attempt["took_s"] for attempt in after)
    beyond_s = lost["in_step_s"] + max(0, retried["took_s"] - alone_s)
    ours_s = retried["began_at"] - ours["killed_at"]
    theirs = run_trainers(WORKER, "deepspeed", {"scratch": str(directory)}, "tuned", restarts=1)[0]
    theirs_s = theirs["began_again_at"] - theirs["killed_at"]

    print("From the kill until the step begins again:")
    print(f"  zerod {ours_s:.2f} s, DeepSpeed ZeRO-2 {theirs_s:.2f} s: {ours_s / theirs_s:.3f}x")
    print(
        f"zerod's survivor: a step took {median(a['took_s'] for a in before):.2f} s before, the "
        f"void one {lost['took_s']:.2f} s, its repeat {retried['took_s']:.2f} s, and later ones "
        f"{alone_s:.2f} s."
    )
    print(
        f"Beyond the interrupted step's forward and backward it lost {beyond_s:.2f} s; the target "
        f"is under {TARGET_S} s: {'met' if beyond_s < TARGET_S else 'missed'}."
    )


if __name__ == "__main__":
    run_on_disk(__doc__, "3 GB", ["torch", "deepspeed", "zerod"], {"kill": compare})
