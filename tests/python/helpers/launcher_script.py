"""A script written for DeepSpeed's launcher. Its last rank dies once, in the middle of a step."""

import argparse
import os
import signal

import torch
import torch.distributed as dist

import zerod
from oracle import Language, tokens

STEPS, CRASH_STEP = 5, 2

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, required=True)
    parser.add_argument("--deepspeed_config")
    parser.add_argument("--out")
    args = parser.parse_args()
    assert args.local_rank == int(os.environ["LOCAL_RANK"])
    dist.init_process_group("gloo")
    engine, *_ = zerod.initialize(args=args, model=Language())
    rank, first_step = dist.get_rank(), engine.global_steps
    for step in range(first_step, STEPS):
        engine.backward(engine(tokens(step, rank)))
        if step == CRASH_STEP and rank + 1 == dist.get_world_size() and not engine.resumed:
            os.kill(os.getpid(), signal.SIGKILL)
        engine.step()
    if rank == 0:
        torch.save((first_step, engine.full_state_dict()), args.out)
    dist.destroy_process_group()
