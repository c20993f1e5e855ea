"""What the manual promises about a run. Each function yields the promises that were broken."""

from dataclasses import dataclass, field

import torch

import zerod
from nemesis import training


@dataclass
class Harm:
    """What one burst did."""

    lost: set[str] = field(default_factory=set)  # Daemons that were killed, or silent for long.
    stopped: set[str] = field(default_factory=set)  # Daemons that got SIGTERM.
    hit_a_trainer: bool = False


def lost_steps(rollbacks, harm, replicas, saved_step):
    """A job goes back only with a chunk's last copy, and then to its newest checkpoint.

    A daemon that stops gives its copies up if there are others, so it counts beside a lost one.
    """
    may_go_back = harm.lost and len(harm.lost | harm.stopped) >= replicas
    for from_step, to_step in rollbacks:
        text = f"lost steps: the job went back from step {from_step} to step {to_step}"
        if not may_go_back:
            yield f"{text}, though every chunk had a copy left"
        elif to_step < saved_step:
            yield f"{text}, though step {saved_step} was saved"


def failed_trainers(errors, harm, workload, steps_by_trainer, saved_step):
    """A trainer that has taken a step in a job with a checkpoint rejoins, whatever happens."""
    if workload.is_team and harm.hit_a_trainer:  # A team ends as one, maybe within PyTorch.
        return
    for name, error in errors:
        if not isinstance(error, zerod.ZerodError) or (saved_step and steps_by_trainer[name]):
            yield f"failed trainer: {name} raised {type(error).__name__}: {error}"


def forgotten_drains(status, addresses):
    """The daemons at `addresses` were drained, and have not been restarted since."""
    holders = {shard["daemon_id"] for job in status["jobs"] for shard in job["shards"]}
    for daemon in status["daemons"]:
        if daemon["address"] in addresses and (
            daemon["id"] in holders or not daemon["is_draining"]
        ):
            yield f"forgotten drain: the daemon at {daemon['address']} is in use again"


def wrong_norms(norms, undisturbed):
    if wrong := [step for step in sorted(norms) if norms[step] != undisturbed.get(step)]:
        yield f"wrong result: the gradient's norm differs in {len(wrong)} steps, from {wrong[0]} on"


def wrong_weights(weights, undisturbed, workload, steps):
    """They are an undisturbed run's bit for bit, and plain PyTorch's to rounding."""
    if wrong := [
        name for name, value in undisturbed.items() if not torch.equal(weights[name], value)
    ]:
        yield f"wrong result: {', '.join(wrong)} differ from an undisturbed run's"
    distance = training.distance_from_pytorch(workload, steps, weights)
    if not distance < (5e-2 if workload.is_bf16_on_nvme else 1e-4):
        yield f"wrong result: the weights are {distance:.2g} of their path away from PyTorch's"
