"""One node's launcher, from its flags to its exit status."""

import argparse
import json
import logging
import os
import secrets
import signal
import time
from contextlib import ExitStack
from typing import NoReturn

from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing.api import SignalException

from zerod._base.logs import enable, first_line, log
from zerod._cli.launcher.agent import run_trainers
from zerod._cli.launcher.arguments import add_arguments
from zerod._cli.launcher.job_cleanup import JobCleanup
from zerod._cli.launcher.node_plan import NodePlan, plan_node
from zerod._cli.launcher.nodes import START_TIMEOUT_S, Nodes
from zerod._cli.launcher.parent_death import dying_with_parent
from zerod._config.config import READ_BY_LAUNCHER, TEMPORARY_JOB
from zerod._config.credentials import generate_secrets
from zerod._config.launcher_defaults import as_defaults
from zerod._launch.private_daemon import (
    ENDS_BY_ITSELF,
    DaemonProcess,
    private_command,
    zeroctl_command,
)
from zerod._launch.stand_in import standing_in
from zerod.errors import ConfigError, Unavailable, ZerodError

_NOTICE_S = 3


def main(args: list[str] | None = None) -> NoReturn:
    """An installed DeepSpeed's own `deepspeed` program calls this while zerod stands in."""
    add_arguments(parser := argparse.ArgumentParser(prog="deepspeed", allow_abbrev=False))
    enable()
    raise SystemExit(launch(parser.parse_args(args)))


def launch(flags: argparse.Namespace) -> int:
    log.setLevel("ERROR" if flags.quiet else flags.log_level.upper())
    if flags.log_level != "debug":  # The agent would repeat our messages, and blame our wrapper.
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True
        logging.getLogger("torch.distributed.elastic.agent.server.api").setLevel(logging.ERROR)
    _catch_signals()
    try:
        plan = plan_node(flags, os.environ)
        nodes = Nodes(plan.place)
        with ExitStack() as cleanup:
            try:
                return _run(plan, nodes, cleanup)
            except BaseException as error:
                nodes.give_up(_describe(error))
                raise
            finally:
                # Other nodes' daemons must outlast node 0's, which may have a save to finish.
                if plan.place.rank == 0:
                    cleanup.close()
                nodes.leave()
    except (SignalException, ZerodError, DistError) as error:
        log.error("%s", _describe(error))
        if isinstance(error, SignalException):
            return 128 + error.sigval
        return 2 if isinstance(error, ConfigError) else 1


def _run(plan: NodePlan, nodes: Nodes, cleanup: ExitStack) -> int:
    place = plan.place
    nodes.agree(
        {
            "--num_nodes": place.count,
            "--max-restarts": plan.max_restarts,
            "the daemons' address": "given" if plan.address else "not given",
            "the job's name": plan.job or "not given",
        }
    )
    job = nodes.broadcast("job", plan.job or f"launch-{secrets.token_hex(4)}", START_TIMEOUT_S)
    daemon = None
    if plan.address:
        address = plan.address
        if plan.job is None and place.rank == 0:
            environ = os.environ | plan.credential_files.as_environment() | {ENDS_BY_ITSELF: "1"}
            cleanup.callback(JobCleanup(zeroctl_command(address), job, environ).finish)
    else:
        texts = json.loads(
            nodes.broadcast_secret(json.dumps(generate_secrets(with_tls=place.count > 1)))
        )
        coordinator = nodes.broadcast("address", "", START_TIMEOUT_S) if place.rank > 0 else ""
        command = private_command(place.host if place.count > 1 else "", coordinator)
        daemon = DaemonProcess(dying_with_parent(command + plan.daemon_flags), os.environ, texts)
        cleanup.callback(_stop_daemon, daemon)
        address = coordinator or nodes.broadcast("address", daemon.address, START_TIMEOUT_S)

    def check_daemon() -> None:
        if daemon is not None and daemon.returncode is not None:
            raise Unavailable(
                f"the daemon ended with status {daemon.returncode}, and the job with it; only a "
                "checkpoint can resume this run"
            )

    log.info("launching job %s on %s; trainers on this node: %d", job, address, plan.trainers)
    if daemon is not None:
        log.info("to watch it: %s", daemon.status_command)
    chosen = (plan.credential_files if daemon is None else daemon.files).as_environment() | {
        "ZEROD_ADDRESS": address,
        "ZEROD_JOB": job,
        TEMPORARY_JOB: "" if plan.job else job,
        READ_BY_LAUNCHER: "1" if plan.has_read_config and daemon is not None else "",
    }
    defaults = {name: value for name, value in chosen.items() if name not in plan.overrides}
    os.environ.update(plan.environment | plan.overrides | as_defaults(defaults, os.environ))
    with standing_in(os.environ) as variables:
        os.environ.update(variables)
        return run_trainers(plan, nodes, check_daemon)


def _stop_daemon(daemon: DaemonProcess) -> None:
    """Lets the daemon finish its saves and exit. A signal kills it at once."""
    daemon.release()
    notice: float | None = time.monotonic() + _NOTICE_S
    try:
        while daemon.returncode is None:
            if notice is not None and time.monotonic() > notice:
                notice = None
                log.info("waiting for the daemon's saves and trainers to end; Ctrl-C kills it")
            time.sleep(0.01)
    finally:
        daemon.kill()


def _catch_signals() -> None:
    """Handles signals as the agent later will, except that nohup keeps its meaning."""

    def stop(number: int, _: object) -> NoReturn:
        raise SignalException("stopped", signal.Signals(number))

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, stop)
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(number.name for number in numbers)


def _describe(error: BaseException) -> str:
    if isinstance(error, SignalException):
        return f"stopped by {error.sigval.name}"
    if isinstance(error, DistError):
        return f"lost node 0's launcher: {first_line(error)}"
    return str(error) or type(error).__name__
