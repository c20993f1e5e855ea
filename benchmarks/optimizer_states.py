"""Times a push and an AdamW update with each `zerod.state`, beside one that has only floats.

The method is that of optimizer_step.py. The peer, "unsplit", has a float for each master and sum
beside the bf16 weight, which is 18 bytes a parameter. The four take turns step by step.
"""

import sys

import torch

from optimizer_step import Zerod, make_workload, parse_arguments
from optimizer_step_peers import MODES
from trainers import verdict

TARGETS = {"fp32": 0.9, "int8": 0.6}


def main() -> None:
    args = parse_arguments(__doc__)
    workload = make_workload(args.parameters)
    names = "unsplit", "fp32", "bf16", "int8"
    systems = {name: Zerod(args.binary, workload, args.threads, state=name) for name in names}
    for _ in range((1 + args.rounds) * len(MODES)):
        for system in systems.values():
            system.step()
    results = {name: system.finish()[0] for name, system in systems.items()}
    if not torch.equal(results["fp32"].master, results["unsplit"].master):
        sys.exit("splitting the masters has changed them")
    print(f"{args.parameters:,} parameters, {args.threads} threads")
    for name, result in results.items():
        print(f"{name:10}{result.step_s * 1e3:8.1f} ms")
    for name, target in TARGETS.items():
        ratio = results[name].step_s / results["unsplit"].step_s
        verdict(f"{name} / unsplit", ratio, at_most=target)


if __name__ == "__main__":
    main()
