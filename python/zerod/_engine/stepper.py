"""Takes a trainer from its backward passes to a step's commit.

A script drives it either as DeepSpeed's engine, which ends a step by the count of micro-batches, or
as a *plain loop*, in which every `optimizer.step()` ends one.
"""

import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch.optim import Optimizer

from zerod._base.locking import exclusive
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._engine.attached_model import AttachedModel
from zerod._engine.checkpoints import Checkpoints
from zerod._engine.follower import Follower, StepResult
from zerod._engine.open_step import OpenStep
from zerod._engine.progress import Progress
from zerod._gradients.step_gradient import Norms, Use, clipping_factor
from zerod._optim.combined import parameters_of
from zerod._optim.twin import StepCall
from zerod._updates.optimizer_hooks import OptimizerHooks, call_with_hooks
from zerod._weights.weights import Weights
from zerod.errors import ConfigError, ZerodError


class Stepper:
    def __init__(
        self,
        config: Config,
        connection: Connection,
        progress: Progress,
        weights: Weights,
        attached: AttachedModel,
        checkpoints: Checkpoints,
        open_step: OpenStep,
        follower: Follower,
        hooks: OptimizerHooks,
    ) -> None:
        self.lock = connection.lock
        self._config = config
        self._membership = connection.membership
        self._transfers = connection.transfers
        self._rank_monitor = connection.rank_monitor
        self._team_loss = connection.team_loss
        self._schema = connection.schema
        self._progress = progress
        self._optimizer = progress.optimizer
        self._weights = weights
        self._attached = attached
        self._checkpoints = checkpoints
        self._edits = attached.edits
        self._open = open_step
        self._gradients = open_step.gradients
        self._gradient = open_step.gradient
        self._micro_batches = open_step.micro_batches
        self._sealer = open_step.sealer
        self._states = open_step.states
        self._own_updates = open_step.own_updates
        self._follower = follower
        self._hooks = hooks
        self._with_momentum: set[int] = set()  # The SGD groups that have been seen with one.

    @exclusive
    def step(self) -> StepResult | None:
        """Ends a micro-batch and, at an accumulation boundary, the step."""
        micro_batches = self._micro_batches
        micro_batches.is_plain_loop = False
        self._end_micro_batch(micro_batches.is_boundary)
        if micro_batches.is_boundary:
            result: StepResult | None = call_with_hooks(self._optimizer, self._end_step)
            return result
        self._gradient.end_micro_batch()
        self._sealer.end_micro_batch()
        self._progress.calls_in_step += 1
        return None

    @exclusive
    def step_optimizer(self, call: StepCall) -> StepResult | None:
        """Ends the step for the job's optimizer, or for one of its members."""
        if (deal := self._progress.deal) is not None and not self._micro_batches.is_boundary:
            raise ConfigError(
                f"zerod's loader has dealt this trainer {len(deal.numbers)} micro-batches for the "
                "step, but optimizer.step() ends it at once; call engine.step() after each instead"
            )
        self._micro_batches.is_plain_loop = True
        self._end_micro_batch(is_last=True)
        with self._progress.scheduled_by_script():
            return self._end_step(call)

    @exclusive
    def sit_out(self) -> None:
        """Ends a step in which zerod's loader has dealt this trainer nothing."""
        self._gradient.reset()  # The script's `zero_grad` has had no chance to run.
        self._end_micro_batch(is_last=True)
        self._end_step()

    @exclusive
    def clip(self, limit: float) -> float:
        """Limits the norm of the step's gradient, and returns what it was."""
        if not self._micro_batches.is_boundary and not self._micro_batches.is_plain:
            raise ConfigError("the gradient has a norm only at an accumulation boundary")
        self._end_micro_batch(is_last=True)
        self._attached.refuse_changes()
        return self._gradient.clip(limit)

    @exclusive
    def run_writing(self, make_write: Callable[[], Callable[[], list[int]]]) -> None:
        """Runs a write round outside a step's end. All trainers call it."""
        self._follower.synchronize()
        self._attached.follow_changes()
        self._follow_slots()
        with self._follower.resumable():
            self._attached.barrier("load_state_dict")
            # The round fetches its tensors again, which would undo their edits.
            self._edits.write_all()
            self._weights.run_write(make_write())

    def _end_micro_batch(self, is_last: bool) -> None:
        if self._gradients.is_running:
            raise ZerodError("a step cannot end within a backward pass; step after it")
        self._team_loss.raise_loss()
        self._follower.await_weights(with_team=is_last)
        self._micro_batches.check_dealt()
        self._rank_monitor.raise_loss()

    def _end_step(self, plain: StepCall | None = None) -> StepResult | None:
        """`plain` is the script's call of an optimizer's `step`, if that ends the step."""
        sealer = self._sealer
        self._prepare_optimizer()
        self._attached.refuse_changes()
        self._checkpoints.before_step()
        stepped = self._tensors_of(None if plain is None else plain.optimizer)
        use = self._prepare_gradient(stepped)
        max_norm, unclipped = self._limit(plain is not None), self._gradient.unclipped_norm
        call = plain or StepCall(self._optimizer)
        # A trainer without a gradient of its own does not know how the script has scaled it.
        may_measure = self._micro_batches.weight > 0 or sealer.is_measured
        has_own = self._own_updates.has_any(call)
        updates = may_measure and has_own
        with self._follower.resumable():
            sealer.push_all()
            norms = sealer.measure() if updates or (may_measure and plain) else Norms()
            if updates:
                sealer.reopen()
                norm = _clip(use, norms, max_norm)
                unclipped = unclipped or norm
            self._send_edits()
            if updates and norms.weight > 0 and math.isfinite(norm):
                self._update(lambda: self._own_updates.run(call, norms, use))
            self._open.plain_end = None if stepped is None else (stepped, norms)
            sealer.commit(use, 0 if has_own else max_norm, self._own_updates.as_if_applied())
            result = self._follower.finish_pending()
        self._rank_monitor.raise_loss()
        if unclipped and result is not None and result.outcome == "applied":
            return replace(result, grad_norm=unclipped)
        return result

    def _prepare_optimizer(self) -> None:
        self._hooks.follow_assignments()
        self._attached.follow_due_changes()
        self._follow_slots()
        # PyTorch's SGD does not dampen the first gradient that it gives to a momentum.
        for index, (rule, _) in enumerate(self._schema.job_rules):
            group = self._optimizer.param_groups[index]
            is_damped = rule == "sgd" and group["momentum"] and group["dampening"]
            if is_damped and index not in self._with_momentum:
                self._with_momentum.add(index)
                self._states.clear_unused(group["params"], "momentum_buffer")

    def _follow_slots(self) -> None:
        """Gives the job the slots that the optimizer needs now. That may be in mid-step."""
        self._states.edited()  # Edits of the state may ask for a slot that the job lacks.
        if not self._schema.lacks_slots():
            return
        held = self._gradient.take_out()
        self._attached.follow_changes()
        by_parameter = {id(tensor.parameter): tensor for tensor in self._attached.tensors}
        for parameter, values in held:
            self._gradient.assign(by_parameter[id(parameter)], values.to(parameter.device))

    def _tensors_of(self, optimizer: Optimizer | None) -> Container[int] | None:
        if optimizer is None:
            return None
        if optimizer is self._optimizer:
            return range(len(self._attached.tensors))
        own = set(map(id, parameters_of(optimizer)))
        return {tensor.id for tensor in self._attached.tensors if id(tensor.parameter) in own}

    def _prepare_gradient(self, stepped: Container[int] | None) -> Use:
        gradients, gradient = self._gradients, self._gradient
        if gradients.has_ignored and not gradients.micro_batches and gradient.is_empty:
            gradients.has_ignored = False
            raise ZerodError(
                "this model's only gradients came from another engine's backward, which gives none "
                "to others; call loss.backward() to train both, or this engine's backward too"
            )
        use = gradient.prepare_step(stepped)
        if gradient.hides_overflow and self._config.scales_loss:
            use.factors = dict.fromkeys(range(len(self._attached.tensors)), math.nan)
        if use.kept and self._progress.deal is not None:
            raise ConfigError(
                "with zerod's loader, the optimizers must step together: call step() on the object "
                "that zerod.initialize returned"
            )
        return use

    def _limit(self, is_plain: bool) -> float:
        """The default limit is DeepSpeed's, so it holds only for an engine that alone clips."""
        config = self._config
        is_default = not (is_plain or self._gradient.is_clipped_by_script)
        return config.gradient_clipping if config.has_gradient_clipping or is_default else 0

    def _send_edits(self) -> None:
        states, weights = self._states, self._weights
        self._edits.gather()
        with self._unless_void():
            self._membership.unless_lost(self._attached.send_edits)
            if edited := states.edited():
                self._membership.unless_lost(lambda: weights.run_write(states.make_write(edited)))
            else:
                states.drop_edits()

    def _update(self, run: Callable[[], None]) -> None:
        try:
            with self._unless_void():
                self._membership.unless_lost(run)
        except BaseException as error:
            self._transfers.abandon(f"its optimizer stopped with {type(error).__name__}")
            raise

    @contextmanager
    def _unless_void(self) -> Iterator[None]:
        """An attempt may turn out to be void when it is reopened. It then takes no more calls."""
        try:
            yield
        except ZerodError:
            if self._membership.trainer.phase != "void":
                raise


def _clip(use: Use, norms: Norms, max_norm: float) -> float:
    """Puts the limit into the factors. Returns the norm before that."""
    unused = {*use.ignored, *use.kept}
    factors = {i: use.factors.get(i, 1.0) for i in norms.of_tensor if i not in unused}
    norm = math.hypot(*(norms.of_tensor[index] * factor for index, factor in factors.items()))
    if (scale := clipping_factor(norm, max_norm)) < 1:
        use.factors = {i: factor * scale for i, factor in factors.items()}
    return norm
