"""A user's script: no address, and no call of close. Usage: launched_script.py OUT [group]"""

import sys

import psutil
import torch
import torch.distributed as dist

import zerod
from oracle import Language, make_config, tokens

if __name__ == "__main__":
    torch.set_num_threads(1)
    if "group" in sys.argv:
        dist.init_process_group("gloo")
    engine, *_ = zerod.initialize(model=Language(), config=make_config())
    children = [child.pid for child in psutil.Process().children()]
    for step in range(3):
        engine.backward(engine(tokens(step, engine.global_rank)))
        engine.step()
    if engine.global_rank == 0:
        torch.save((children, engine.full_state_dict()), sys.argv[1])
    if dist.is_initialized():
        dist.destroy_process_group()
