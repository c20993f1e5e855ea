"""The launcher's command line. Where DeepSpeed has a flag, it has DeepSpeed's name."""

import argparse
from collections.abc import Callable
from typing import Any

_NO_SSH = "nothing is started on other hosts; run the launcher on each, with its own --node_rank"
_REFUSED = {
    "-H --hostfile --launcher --launcher_args --force_multi": _NO_SSH,
    "--ssh_port --no_ssh_check --venv_script": _NO_SSH,
    "-i --include -e --exclude": "choose GPUs with CUDA_VISIBLE_DEVICES",
    "--bind_cores_to_rank --bind_core_list": "use numactl in a script, with --no_python",
    "--enable_each_rank_log": "redirect the output in a script, with --no_python",
    "--save_pid": "the shell has it in $!",
    "--autotuning": "`python -m zerod plan` tells what a configuration takes",
}


class _Refuse(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, _: Any, __: Any, flag: str | None = None
    ) -> None:
        parser.exit(2, f"zerod: DeepSpeed's {flag} is not supported: {self.const}\n")


def _integer(least: int, most: int = 2**31, unset: int | None = None) -> Callable[[str], Any]:
    def integer(text: str) -> int | None:
        if (value := int(text)) == unset:
            return None
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return value

    return integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FLAG ...] SCRIPT [ARGUMENT ...]"

    def add(group: Any, flags: str, summary: str, **options: Any) -> None:
        """Takes a flag with hyphens or with underscores."""
        spellings = [
            flag[:2] + flag[2:].replace(*swap) for flag in flags.split() for swap in ("-_", "_-")
        ]
        action = group.add_argument(*flags.split(), help=summary, **options)
        if others := sorted(set(spellings) - set(flags.split())):
            group.add_argument(*others, dest=action.dest, help=argparse.SUPPRESS, **options)

    count = {"type": _integer(1, 2**16, unset=-1), "metavar": "N"}
    switch = {"action": "store_true"}
    directories = {"action": "append", "default": [], "metavar": "DIR"}

    group = parser.add_argument_group("trainers")
    add(group, "--num_gpus --num_accelerators", "on this node [one for each GPU, or 1]", **count)
    add(group, "--max-restarts", "after a crash [0]", type=_integer(0), default=0, metavar="N")
    add(group, "--module", "SCRIPT is a module, as for python -m", **switch)
    add(group, "--no_python", "SCRIPT is a program", **switch)
    add(group, "--no_local_rank", "do not pass --local_rank=N", **switch)

    group = parser.add_argument_group("nodes")
    add(group, "--num_nodes", "run the launcher on each [1]", **count)
    add(group, "--node_rank", "from 0", type=_integer(0, 2**16, unset=-1), metavar="N")
    add(group, "--master_addr", "node 0's address [127.0.0.1, for one node]", metavar="HOST")
    ports = {"type": _integer(1, 65535), "metavar": "PORT"}
    add(group, "--master_port", "[a free one, or 29500 for several nodes]", **ports)
    add(group, "--no_ssh", "always so", **switch)

    group = parser.add_argument_group("the job and its daemon")
    add(group, "--address", "use these daemons, and start none [ZEROD_ADDRESS]")
    add(group, "--job", "its name [ZEROD_JOB, or a random one]", metavar="NAME")
    add(group, "--config", "the JSON file [the script's --deepspeed_config]", metavar="FILE")
    add(group, "--memory", "the daemon's budget, like 64GiB", metavar="SIZE")
    add(group, "--gpu-memory", "its budget on each GPU [zerod.gpu_memory]", metavar="SIZE")
    add(group, "--nvme-dir", "for the nvme tier; may be repeated [nvme_path]", **directories)
    add(group, "--checkpoint-root", "where it may write; may be repeated", **directories)

    levels = ["debug", "info", "warning", "error", "critical"]
    add(parser, "--log_level", "the launcher's own [info]", choices=levels, default="info")
    add(parser, "-q --quiet", "--log_level error", **switch)
    for flags, advice in _REFUSED.items():
        parser.add_argument(
            *flags.split(), action=_Refuse, nargs="?", const=advice, help=argparse.SUPPRESS
        )
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
