"""Rank 1 may end after one step of three. Usage: failing_script.py raise|exit|none OUT"""

import sys

import torch

import zerod
from oracle import Language, make_config, tokens, train

if __name__ == "__main__":
    ending, out = sys.argv[1:]
    engine, *_ = zerod.initialize(model=Language(), config=make_config(), dist_init_required=False)
    try:
        for step in range(3):
            train(engine, [tokens(step, engine.global_rank)])
            if engine.global_rank == 1 and ending == "raise":
                raise MemoryError
            if engine.global_rank == 1 and ending == "exit":
                sys.exit(3)
    finally:
        if engine.global_rank == 0:
            torch.save(engine.full_state_dict(), out)
