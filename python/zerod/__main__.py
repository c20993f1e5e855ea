"""`python -m zerod`."""

import argparse
import json
import os
import sys
from dataclasses import asdict

from zerod import _native
from zerod._base import logs
from zerod._cli import launcher, run
from zerod._cli.estimate import Estimate, estimate
from zerod._config import load_config
from zerod.errors import ConfigError

_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}


def _count(text: str) -> int:
    factor = _SUFFIXES.get(text[-1:].upper())
    try:
        value = float(text[:-1] if factor else text) * (factor or 1)
    except ValueError:
        value = 0
    if not 1 <= value <= 1e15 or abs(value - round(value)) > 1e-3:
        raise argparse.ArgumentTypeError(f"'{text}' is not a count, like 8, 124M or 7e9")
    return round(value)


def _size(text: str) -> int:
    try:
        return _native.parse_bytes(text)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _state_bytes(text: str) -> float:
    if not 0 <= (number := float(text)) <= 1024:
        raise argparse.ArgumentTypeError(f"expected 0 to 1024, not {text}")
    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m zerod")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check a configuration, and print the memory, disk and traffic that it will take"
    plan = commands.add_parser("plan", help=summary, description=summary)
    plan.add_argument("config", help="the JSON file")
    plan.add_argument("--parameters", type=_count, required=True, help="trained ones, like 7e9")
    plan.add_argument("--trainers", type=_count, help="[as the batch sizes imply]")
    plan.add_argument("--daemons", type=_count, default=1, help="[1]")
    plan.add_argument("--hosts", type=_count, help="of the trainers, for team: host [--daemons]")
    plan.add_argument("--memory", type=_size, help="each daemon's; fail if the job does not fit")
    own_state = "for each parameter, of an optimizer that runs in the trainers"
    plan.add_argument("--state-bytes", type=_state_bytes, metavar="BYTES", help=own_state)
    plan.add_argument("--gpu", action="store_true", help="the trainers are on GPUs")
    plan.add_argument("--json", action="store_true", help="for programs")
    summary = "start a daemon, and run a training script on it under PyTorch's elastic agent"
    launcher.add_arguments(
        commands.add_parser("launch", help=summary, description=summary, allow_abbrev=False)
    )
    summary = "run a command, and its children, with zerod in DeepSpeed's place"
    run.add_arguments(commands.add_parser("run", help=summary, description=summary))
    return parser


def _describe(plan: Estimate) -> str:
    size = _native.format_bytes
    least = f"--memory must be at least {plan.daemon_least_budget_bytes // 2**20}MiB"
    if plan.tier == "nvme":
        least += f", and is taken to be {size(plan.daemon_budget_bytes)}"
    on_gpus = f"all of it fits --gpu-memory {plan.daemon_least_gpu_budget_bytes // 2**20}MiB"
    rows = [
        ("Memory per trainer", plan.trainer_memory_bytes, "and activations, and PyTorch itself"),
        ("Memory per daemon", plan.daemon_memory_bytes, least),
        ("GPU memory per daemon", plan.daemon_gpu_bytes, on_gpus),
        ("Disk per daemon", plan.daemon_disk_bytes, ""),
        ("One checkpoint", plan.checkpoint_bytes, ""),
        ("Per step, a trainer pushes", plan.trainer_push_bytes, ""),
        ("  and fetches", plan.trainer_fetch_bytes, ""),
        ("  and sends its team", plan.trainer_team_bytes, ""),
        ("Per step, a daemon receives", plan.daemon_receive_bytes, ""),
        ("  and sends", plan.daemon_send_bytes, ""),
        ("  of which to its backups", plan.daemon_forward_bytes, "and as much comes in"),
        ("  reads from its disks", plan.disk_read_bytes, ""),
        ("  may read again", plan.disk_reread_bytes, "for a trainer that fetches late"),
        ("  and writes", plan.disk_write_bytes, ""),
    ]
    teams = f" in teams of {plan.team_size}" if plan.team_size > 1 else ""
    heading = (
        f"{plan.parameters:,} parameters in {plan.dtype}, {plan.rule}, stage {plan.stage}, "
        f"{plan.tier} tier; trainers: {plan.trainers}{teams}, daemons: {plan.daemons}"
        + (f", replicas: {plan.replicas}" if plan.replicas > 1 else "")
    )
    lines = [
        f"{name:<28}{size(value):>10}   {note}".rstrip() for name, value, note in rows if value
    ]
    if plan.left_to_auto:
        lines.append(
            f"Left to Hugging Face, and taken at their defaults: {', '.join(plan.left_to_auto)}"
        )
    return "\n".join([heading, *lines])


def main() -> int:
    arguments = _parser().parse_args()
    logs.enable()
    commands = {"launch": launcher.launch, "plan": _plan, "run": run.run}
    return commands[arguments.command](arguments)


def _plan(arguments: argparse.Namespace) -> int:
    try:
        config = load_config(
            arguments.config,
            world_size=arguments.trainers,
            environ=os.environ,
            has_gpu=lambda: arguments.gpu,
            has_data=None,
            leaves_auto=True,
        )
        daemons, hosts = arguments.daemons, arguments.hosts or arguments.daemons
        plan = estimate(
            config, arguments.parameters, daemons, arguments.memory, hosts, arguments.state_bytes
        )
    except ConfigError as error:
        print(f"zerod: {error}", file=sys.stderr)
        return 1
    logs.report_no_effect(config.no_effect)
    print(json.dumps(asdict(plan), indent=2) if arguments.json else _describe(plan))
    if plan.daemon_budget_bytes >= plan.daemon_least_budget_bytes:
        return 0
    others = ', add daemons, or set offload_optimizer.device to "nvme"' * (plan.tier == "cpu")
    print(
        f"zerod: the job does not fit --memory {_native.format_bytes(plan.daemon_budget_bytes)}; "
        f"raise it{others}",
        file=sys.stderr,
    )
    return 1


if __name__ == "__main__":
    sys.exit(main())
