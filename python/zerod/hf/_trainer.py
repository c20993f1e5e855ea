"""`Trainer`."""

import os
import warnings
from collections.abc import MutableMapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import nn
from torch.optim import Optimizer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from zerod._base.logs import log, warn_once
from zerod._base.replacing import replacing
from zerod._checkpoint.storage import Storage
from zerod._compat.deepspeed_engine import DeepSpeedEngine
from zerod._compat.transformers.optim_names import class_with_a_rule
from zerod._compat.transformers.resumption import resuming
from zerod._engine.engine import Engine, open_engines
from zerod._optim.builder import optimizer_from_config
from zerod._optim.schedule import scheduler_from_config
from zerod.errors import CheckpointError, ConfigError
from zerod.hf._accelerate import Accelerator, refuse_other_backends
from zerod.hf._adapters import has_adapters, load_adapters, state_without_frozen_base
from zerod.hf._arguments import TrainingArguments, make_document
from zerod.hf._casts import cast_inputs
from zerod.hf._document import NODE_LOCAL, Document
from zerod.hf._folders import (
    best_named_by,
    check_complete,
    has_engine_state,
    mark_incomplete,
    newest_complete,
)
from zerod.hf._nodes import complete_everywhere, shares_disk_with_lower_writer
from zerod.hf._optimizer import EngineOptimizer
from zerod.hf._preemption import SaveAfterStep

_GLOBAL_BATCH = "global_batch"  # A key of a checkpoint's `client_state`.


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Without `deepspeed=` in its arguments, it trains at stage 2.

    It combines with another library's trainer: `class Mine(zerod.hf.Trainer, trl.DPOTrainer)`.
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
        self._saved_step: int | None = None  # That of this run's last checkpoint.
        if self.args.enable_jit_checkpoint:
            self.add_callback(SaveAfterStep(self.pop_callback(JITCheckpointCallback)))

    @property
    def engine(self) -> DeepSpeedEngine | None:
        """The engine, once training has begun."""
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
        self.accelerator.adopt_document(Document(self._make_document().for_engine()))
        gather = self.accelerator.gather_for_metrics
        self.gather_function = partial(gather, use_gather_object=self.args.eval_use_gather_object)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """As in DeepSpeed, the configuration's has one group, so biases and norms decay too."""
        if (spec := self._make_document().take("optimizer")) is not None:
            if self.optimizer is None:
                trained = [p for p in self.model.parameters() if p.requires_grad]
                self.optimizer = optimizer_from_config(spec, self.model, trained)
            elif self.engine is None:
                log.warning('the "optimizer" section has no effect: an optimizer was passed in')
        chosen = self.optimizer_cls_and_kwargs or class_with_a_rule(self.args)
        with replacing(self, optimizer_cls_and_kwargs=chosen):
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
        return self.accelerator.document.tensor_parallel

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = self._find_checkpoint(resume_from_checkpoint) if resume_from_checkpoint else None
        self._saved_step = None
        # Two nodes that write and delete the same files would get in each other's way.
        on_each_node = self.args.save_on_each_node and not shares_disk_with_lower_writer(
            self.args.output_dir, self.args.should_save, self._step_timeout_s
        )
        if optimizer := self._open_optimizer():
            optimizer.attach_model()
        config = self.accelerator.document.for_engine()
        with replacing(self.args, save_on_each_node=on_each_node), resuming(self, config):
            output = super().train(folder, *args, **kwargs)
        if optimizer := self._open_optimizer():
            optimizer.let_go()
        return output

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The base class would not prepare the model if a reference model had been prepared, and
        for a `_full_eval` argument it would also cast what the model keeps in fp32.
        """
        self.accelerator.prepare_model(self.model, evaluation_mode=True)
        with replacing(self.args, bf16_full_eval=False, fp16_full_eval=False):
            return super().evaluation_loop(*args, **kwargs)

    def _open_optimizer(self) -> EngineOptimizer | None:
        optimizer = self.optimizer
        is_open = isinstance(optimizer, EngineOptimizer) and optimizer.engine.zerod_control.is_open
        return cast(EngineOptimizer, optimizer) if is_open else None

    def _make_document(self) -> Document:
        return make_document(self.args, self.args.deepspeed)

    @property
    def _has_own_disks(self) -> bool:
        return self.accelerator.document.get(NODE_LOCAL) is True

    @property
    def _step_timeout_s(self) -> float:
        return self.accelerator.document.step_timeout_s

    def _storage(self, folder: str | Path) -> Storage:
        return Storage(folder, self._step_timeout_s)

    def _has_engine_state(self, folder: str) -> bool:
        return self._storage(folder).call(has_engine_state, folder)

    def _find_checkpoint(self, asked: Any) -> str:
        if asked is True:
            asked = newest_complete(self.args.output_dir, self._has_own_disks, self._step_timeout_s)
        folder: str = os.fspath(asked)
        storage = self._storage(folder)
        if self._has_own_disks:
            complete_everywhere(folder, self._step_timeout_s)
        storage.call(check_complete, folder)
        if self._has_own_disks and (best := storage.call(best_named_by, folder)):
            complete_everywhere(best, self._step_timeout_s)
        return folder

    def _engines(self) -> list[Engine]:
        """Returns the model's engines, with or without an optimizer."""
        return [each for each in open_engines() if each.module is vars(self).get("model")]

    def _prepare_input(self, data: Any) -> Any:
        data = super()._prepare_input(data)
        if isinstance(data, MutableMapping) and (dtype := self.accelerator.model_dtype) is not None:
            cast_inputs(data, self.model, dtype, self.label_names)
        return data

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if self.engine is not None:
            self.engine.zerod_control.sync_random_state()

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # No node may mark the folder complete, and delete older ones, before all ranks have saved.
        self.accelerator.wait_for_everyone()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`Accelerator.prepare` moves what this rank is to hold, unless it is needed earlier."""
        # TRL then runs the model as its own reference, from within the trainer's constructor.
        if getattr(self.args, "precompute_ref_log_probs", False):
            self.accelerator.place_model(model)

    def _save_checkpoint(self, model: nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
        # A step may be saved again as its epoch ends, and its folder stays valid meanwhile.
        if self.args.should_save and self.state.global_step != self._saved_step:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial), name)
            self._storage(folder).call(mark_incomplete, folder)
        self.accelerator.wait_for_everyone()  # No rank may have the engine save before that.
        super()._save_checkpoint(model, trial, *args, **kwargs)
        self._saved_step = self.state.global_step

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is None and (engine := self._engine_that_saves_the_weights()) is not None:
            return self._save_ungathered(engine, output_dir or self.args.output_dir)
        is_adapted = has_adapters(self.model)
        if state_dict is None and is_adapted and self.args.should_save and self.get_tp_size() == 1:
            state_dict = state_without_frozen_base(self.model)
        super()._save(output_dir, state_dict)

    def _engine_that_saves_the_weights(self) -> Engine | None:
        """Returns the engine if the configuration forbids gathering them. Adapters are exempt."""
        engines = (
            each for each in self._engines() if not each.zerod_control.config.gathers_on_save
        )
        return None if has_adapters(self.model) else next(engines, None)

    def _save_ungathered(self, engine: Engine, output_dir: str) -> None:
        """Writes Trainer's other files, and the engine's checkpoint in place of the weights."""
        if self.args.should_save:
            super()._save(output_dir, {})
            for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
                self._storage(output_dir).call(Path(output_dir, name).unlink, missing_ok=True)
            warn_once(
                "gather_16bit_weights_on_model_save is false, so Trainer saves zerod's checkpoint "
                f"in place of {SAFE_WEIGHTS_NAME}; `zeroctl export` makes that file from it"
            )
        self._save_engine(engine, output_dir)

    def _save_engine(self, engine: Engine, output_dir: str) -> None:
        engine.save_checkpoint(
            output_dir,
            client_state={_GLOBAL_BATCH: self._global_batch(engine)},
            exclude_frozen_parameters=has_adapters(self.model),
        )

    def _global_batch(self, engine: Engine) -> int:
        per_trainer: int = self._train_batch_size * self.args.gradient_accumulation_steps
        return per_trainer * engine.data_parallel_size

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.engine is not None
        if self._engine_that_saves_the_weights() is None:  # Otherwise `_save` has done it.
            self._save_engine(self.engine, output_dir)
        if self.args.should_save:
            path = os.path.join(output_dir, SCHEDULER_NAME)
            self._storage(output_dir).call(torch.save, self.lr_scheduler.state_dict(), path)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if self._has_engine_state(resume_from_checkpoint):
            return self._load_adapters(resume_from_checkpoint)
        stock_state = Path(resume_from_checkpoint, OPTIMIZER_NAME)
        if not self._storage(resume_from_checkpoint).call(os.path.exists, stock_state):
            log.warning("%s has only weights: the optimizer starts afresh", resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not self._has_engine_state(checkpoint):
            return super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[no-any-return]
        engine = self._load_engine(checkpoint, weights_only=False)
        storage = self._storage(checkpoint)
        if storage.call(os.path.exists, path := os.path.join(checkpoint, SCHEDULER_NAME)):
            self.lr_scheduler.load_state_dict(storage.call(torch.load, path, weights_only=True))
            return
        with warnings.catch_warnings(action="ignore"):  # DeepSpeed kept the scheduler itself.
            for _ in range(engine.global_steps - engine.skipped_steps):
                self.lr_scheduler.step()

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        if self._has_engine_state(self.state.best_model_checkpoint):
            self._load_adapters(self.state.best_model_checkpoint)
            self._load_engine(self.state.best_model_checkpoint, weights_only=True)
        else:
            super()._load_best_model()

    def _load_adapters(self, checkpoint: str) -> None:
        """Call it before the engine's load, which has the trained tensors in full precision."""
        if has_adapters(self.model):
            load_adapters(self.model, checkpoint, self._storage(checkpoint))

    def _load_engine(self, checkpoint: str, weights_only: bool) -> DeepSpeedEngine:
        assert self.engine is not None
        _, saved = self.engine.load_checkpoint(checkpoint, load_module_only=weights_only)
        if saved is None:
            raise CheckpointError(f"{checkpoint} lacks the checkpoint that its latest file names")
        batch = self._global_batch(self.engine)
        finds_its_place = not (weights_only or self.args.ignore_data_skip)
        if finds_its_place and saved.get(_GLOBAL_BATCH, batch) != batch:
            raise ConfigError(
                f"{checkpoint} was trained with {saved[_GLOBAL_BATCH]} samples a step, but this "
                f"run has {batch}, so Trainer would go on at the wrong place in the data; make "
                "them equal with gradient_accumulation_steps, or set ignore_data_skip=True"
            )
        return self.engine


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """Takes `Seq2SeqTrainingArguments`."""


_OVERRIDDEN = (
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_move_model_to_device",
    "_prepare_input",
    "_save",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
    "get_tp_size",
)
