"""`Trainer`."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.optim import Optimizer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from zerod._deepspeed.engine import DeepSpeedEngine
from zerod._engine import Engine, open_engines
from zerod._logging import log
from zerod._optimizer import optimizer_from_config
from zerod._schedule import scheduler_from_config
from zerod._stage3.lazy import copy_of, home_of
from zerod.errors import CheckpointError, ConfigError
from zerod.hf._accelerator import Accelerator, refuse_other_backends
from zerod.hf._arguments import TrainingArguments, make_document
from zerod.hf._document import Document


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Without `deepspeed=` in its arguments, it trains at stage 2.

    It also serves as the first base of a subclass: `class Mine(zerod.hf.Trainer, OtherTrainer)`.
    """

    accelerator: Accelerator
    optimizer: Optimizer | None
    lr_scheduler: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name in _OVERRIDDEN:
            if not hasattr(transformers.Trainer, name):
                raise ImportError(
                    f"zerod.hf needs Trainer.{name}, which transformers "
                    f"{transformers.__version__} lacks"
                )
        super().__init__(*args, **kwargs)

    @property
    def engine(self) -> DeepSpeedEngine | None:
        """Once training has begun."""
        return getattr(self.optimizer, "engine", None)

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.deepspeed and not isinstance(self.args, TrainingArguments):
            raise ConfigError("deepspeed= needs zerod.hf.TrainingArguments, or a subclass of it")
        if self.args.auto_find_batch_size or self.args.parallelism_config is not None:
            raise ConfigError(
                "zerod.hf supports neither auto_find_batch_size nor parallelism_config"
            )
        refuse_other_backends(self.args.fsdp)
        if (
            self._make_document().tensor_parallel > 1
            and not self.args.average_tokens_across_devices
        ):
            raise ConfigError("tensor parallelism needs average_tokens_across_devices=True")
        self.args._n_gpu = min(self.args.n_gpu, 1)  # No DataParallel.
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator
        self.accelerator._adopt(Document(self._make_document().for_engine()))
        gather = self.accelerator.gather_for_metrics
        self.gather_function = partial(gather, use_gather_object=self.args.eval_use_gather_object)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """As in DeepSpeed, the configuration's has one group, so biases and norms decay too."""
        if (spec := self._make_document().take("optimizer")) is not None:
            if self.optimizer is None:
                trained = [p for p in self.model.parameters() if p.requires_grad]
                self.optimizer = optimizer_from_config(spec, trained)
            elif self.engine is None:
                log.warning('the "optimizer" section has no effect: an optimizer was passed in')
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        document, warmup = self._make_document(), self.args.get_warmup_steps(num_training_steps)
        document.match(
            {
                "scheduler.params.total_num_steps": ("the number of steps", num_training_steps),
                "scheduler.params.warmup_num_steps": ("warmup_steps", max(1, warmup)),
            }
        )
        if (spec := document.take("scheduler")) is not None:
            if self.lr_scheduler is not None:
                log.warning('the "scheduler" section has no effect: a scheduler was passed in')
            elif (scheduled := optimizer or self.optimizer) is not None:
                self.lr_scheduler = scheduler_from_config(spec, scheduled)
                self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        for engine in self._engines():
            engine.close()
        return super().call_model_init(*args, **kwargs)

    def get_tp_size(self) -> int:
        return self.accelerator._document.tensor_parallel

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        engine = self.engine
        if engine is not None and engine.resumed:
            raise ConfigError(
                f"the named job is at step {engine.global_steps}, but Trainer keeps its own "
                "position: pass resume_from_checkpoint, or delete the job"
            )
        return super().training_step(*args, **kwargs)

    def _make_document(self) -> Document:
        return make_document(self.args, self.args.deepspeed)

    def _engines(self) -> list[Engine]:
        """The model's, with or without an optimizer."""
        return [each for each in open_engines() if each.module is vars(self).get("model")]

    def _prepare_input(self, data: Any) -> Any:
        data = super()._prepare_input(data)
        if isinstance(data, torch.Tensor) and data.is_floating_point():
            for engine in self._engines():
                data = data.to(dtype=engine._config.dtype)
        return data

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if self.engine is not None and (splitting := self.engine._binding.splitting) is not None:
            splitting.group.share_random_state()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`Accelerator.prepare` moves what this rank is to hold."""

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        adapters = getattr(self.model, "peft_config", None)
        if state_dict is None and adapters and self.args.should_save and self.get_tp_size() == 1:
            state_dict = _without_frozen_base(self.model, list(adapters))
        if self.args.save_only_model and Path(output_dir or "").name.startswith("checkpoint-"):
            for name in _MARKS:  # An earlier run's state would be taken for these weights'.
                Path(output_dir or "", name).unlink(missing_ok=True)
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.engine is not None
        is_adapted = bool(getattr(self.model, "peft_config", None))
        self.engine.save_checkpoint(output_dir, exclude_frozen_parameters=is_adapted)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if _has_engine_state(resume_from_checkpoint):
            return
        if os.path.exists(os.path.join(resume_from_checkpoint, OPTIMIZER_NAME)):
            raise CheckpointError(
                f"{resume_from_checkpoint} has its optimizer state in {OPTIMIZER_NAME}, which "
                "zerod cannot load; to go on from the weights alone, move that file away"
            )
        log.warning("%s has only weights: the optimizer starts afresh", resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _has_engine_state(checkpoint):
            return
        engine = self._load_engine(checkpoint, weights_only=False)
        engine.resumed = False
        if os.path.exists(path := os.path.join(checkpoint, SCHEDULER_NAME)):
            self.lr_scheduler.load_state_dict(torch.load(path, weights_only=True))
            return
        with warnings.catch_warnings(action="ignore"):  # DeepSpeed kept the scheduler itself.
            for _ in range(engine.global_steps - engine.skipped_steps):
                self.lr_scheduler.step()

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        if _has_engine_state(self.state.best_model_checkpoint):
            self._load_engine(self.state.best_model_checkpoint, weights_only=True)
        else:
            super()._load_best_model()

    def _load_engine(self, checkpoint: str, weights_only: bool) -> DeepSpeedEngine:
        assert self.engine is not None
        if self.engine.load_checkpoint(checkpoint, load_module_only=weights_only)[0] is None:
            raise CheckpointError(f"{checkpoint} lacks the checkpoint that its latest file names")
        return self.engine


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """Takes `Seq2SeqTrainingArguments`."""


_MARKS = ("latest", "latest_universal")
_OVERRIDDEN = (
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_move_model_to_device",
    "_prepare_input",
    "_save",
    "_save_optimizer_and_scheduler",
    "get_tp_size",
)


def _has_engine_state(checkpoint: str) -> bool:
    return any(os.path.exists(os.path.join(checkpoint, n)) for n in _MARKS)


def _without_frozen_base(model: Any, adapters: list[str]) -> dict[str, Any]:
    """All that PEFT may save, so that stage 3 does not fetch the rest."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    kept = {id(p) for table in tables if table is not None for p in table.parameters()}
    state = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if home_of(value) is None:
            state[name] = value.detach() if isinstance(value, torch.Tensor) else value
        elif value.requires_grad or id(value) in kept or any(each in name for each in adapters):
            state[name] = copy_of(value).cpu()
    return state
