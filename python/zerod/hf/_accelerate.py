"""`Accelerator`."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import accelerate
import torch
from accelerate.utils import MODEL_NAME, recursively_apply
from accelerate.utils.deepspeed import DummyScheduler
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer

from zerod._base.replacing import replacing
from zerod._compat.deepspeed_engine import DeepSpeedEngine
from zerod._compat.initialize import start_engine
from zerod._engine.engine import Engine, open_engines
from zerod._launch.ranks import Launch
from zerod._optim.combined import parameters_of
from zerod.errors import CheckpointError, ConfigError
from zerod.hf._arguments import DEFAULT_CONFIG
from zerod.hf._casts import EnginelessCasts
from zerod.hf._document import NODE_LOCAL, Document
from zerod.hf._dummies import replace_dummies
from zerod.hf._optimizer import EngineOptimizer
from zerod.hf._scheduler import CountedScheduler


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Trains one model through zerod. `prepare` returns that model itself, not a wrapper.

    The configuration is `config`, or else that of `deepspeed_plugin`, or else stage 2.
    """

    def __init__(
        self, *args: Any, config: object = None, deepspeed_plugin: Any = None, **kwargs: Any
    ) -> None:
        if config is not None and deepspeed_plugin is not None:
            raise ConfigError("config= and deepspeed_plugin= are both given; keep one")
        refuse_other_backends(kwargs.get("deepspeed_plugins"), kwargs.get("fsdp_plugin"))
        document = Document(getattr(deepspeed_plugin, "deepspeed_config", config) or DEFAULT_CONFIG)
        if kwargs.get("mixed_precision") is None and len(args) < 3:
            enabled = [name for name in ("fp16", "bf16") if document.get(f"{name}.enabled") is True]
            kwargs["mixed_precision"] = enabled[0] if enabled else None
        Launch.discover(os.environ)  # It tells accelerate of Slurm's or MPI's ranks.
        super().__init__(*args, **kwargs)
        document.match_precision("mixed_precision == '{}'", self.mixed_precision)
        given = document.get("gradient_accumulation_steps")
        if self.gradient_accumulation_steps == 1 and isinstance(given, int):
            self.gradient_accumulation_steps: int = given
        accumulation = ("Accelerator's", self.gradient_accumulation_steps)
        document.match({"gradient_accumulation_steps": accumulation}, adds=True)
        if document.get("gradient_clipping") is None:
            document.put("gradient_clipping", 0)
        # As in accelerate, "auto" is the engine's default limit of 1.
        document.fill({"gradient_clipping": None})
        if self.project_configuration.save_on_each_node:
            document.put(NODE_LOCAL, True)
        self.adopt_document(document)

    def adopt_document(self, document: Document) -> None:
        """Sets up zerod's fields, also in a stock Accelerator whose class was just changed."""
        world_size = Launch.discover(os.environ).world_size
        if self.num_processes != world_size:
            raise ConfigError(
                f"the launch has {world_size} ranks, but accelerate sees {self.num_processes}; "
                "on CPUs, pass use_cpu=True to TrainingArguments, or cpu=True to Accelerator"
            )
        if world_size % document.tensor_parallel != 0:
            raise ConfigError(
                f"tensor_parallel.autotp_size is {document.tensor_parallel}, which does not divide "
                f"the launch's {world_size} trainers"
            )
        if self.device.type == "cpu":
            document.put("zerod.device", "cpu")
        self.scaler = None  # The engine scales the loss.
        self.document = document
        self._mesh: DeviceMesh | None = None
        self._drops_copies = False
        self._idle_engines: list[DeepSpeedEngine] = []
        self._casts = EnginelessCasts()

    @property
    def engine(self) -> DeepSpeedEngine | None:
        """The trained model's engine, once its optimizer has been prepared."""
        return self._optimizers[0].engine if self._optimizers else None

    def prepare(self, *args: Any, device_placement: list[bool | None] | None = None) -> Any:
        objects = replace_dummies(args, self._models, self.document, self._readers)
        models = [each for each in objects if isinstance(each, nn.Module)]
        for model in models:
            self._register(model)
        for loader in (each for each in objects if isinstance(each, torch.utils.data.DataLoader)):
            if loader.batch_size and not self.split_batches:
                self.document.fill({"train_micro_batch_size_per_gpu": loader.batch_size})
        prepared = {
            id(each): self.prepare_optimizer(each)
            for each in objects
            if isinstance(each, Optimizer)
        }
        prepared |= {id(model): self.prepare_model(model) for model in models}
        results = []
        for each, given, placed in zip(
            objects, args, device_placement or [None] * len(args), strict=True
        ):
            if isinstance(given, DummyScheduler):  # It counts steps, however many ranks there are.
                self._schedulers.append(CountedScheduler(each, self._optimizers, 1, True))
                results.append(self._schedulers[-1])
            elif id(each) in prepared:
                results.append(prepared[id(each)])
            else:
                results.append(super().prepare(each, device_placement=[placed]))
        return tuple(results) if len(results) > 1 else results[0]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Until the model has an optimizer, each rank holds all of it, or at stage 3 daemons do.

        Either way it is cast as a trained model is.
        """
        self._register(model)
        self.place_model(model, moves=device_placement is not False)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if isinstance(optimizer, EngineOptimizer):
            self._optimizers: list[EngineOptimizer] = [optimizer]
            return optimizer
        if self._optimizers:
            raise ConfigError(
                "an Accelerator trains one model with one optimizer; for more, use zerod.initialize"
            )
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        owners = [m for m in self._models if held <= set(map(id, m.parameters()))]
        if not owners:
            raise ConfigError(
                "prepare the optimizer with or after the one model that has all its parameters"
            )
        self._casts.undo(owners[0])
        self._casts.forget()
        self._optimizers.append(EngineOptimizer(self._start(owners[0], optimizer)))
        return self._optimizers[0]

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if not isinstance(scheduler, CountedScheduler):
            settings = self._optimizers, self._readers, self.step_scheduler_with_optimizer
            scheduler = CountedScheduler(scheduler, *settings)
        if scheduler not in self._schedulers:
            self._schedulers.append(scheduler)
        return scheduler

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        optimizer = self._need_optimizer()
        retain_graph = bool(kwargs.pop("retain_graph", False))
        if refused := [name for name, value in kwargs.items() if value]:
            raise ConfigError(f"zerod's backward does not take {refused[0]}=")
        optimizer.engine.set_gradient_accumulation_boundary(self.sync_gradients)
        scaled_loss = loss / self.gradient_accumulation_steps
        optimizer.engine.backward(scaled_loss, retain_graph, scale_wrt_gas=False)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor | None:
        """Within an accumulation window it only returns None."""
        optimizer = self._need_optimizer()
        given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        trained = (each for each in parameters_of(optimizer) if each.requires_grad)
        if not self.sync_gradients:
            return None
        if norm_type != 2 or not set(map(id, given)).issuperset(map(id, trained)):
            return nn.utils.clip_grad_norm_(given, max_norm, norm_type)
        optimizer.engine.set_gradient_accumulation_boundary(True)
        return torch.tensor(optimizer.engine.clip_grad_norm_(max_norm), device=self.device)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Does nothing, since the daemons unscale the gradients."""

    def gather(self, tensor: Any) -> Any:
        gathered = super().gather(tensor)
        if not self._drops_copies:
            return gathered
        shape = -1, self.document.tensor_parallel

        def firsts(rows: torch.Tensor) -> torch.Tensor:
            by_rank = rows.unflatten(0, (self.num_processes, -1))
            return torch.unflatten(by_rank, 0, shape)[:, 0].flatten(0, 1)

        return recursively_apply(firsts, gathered)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Returns each sample once, though all ranks of a tensor-parallel group have it."""
        size = self.document.tensor_parallel
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object and self.process_index % size > 0:
            input_data = []
        self._drops_copies = size > 1
        try:
            return super().gather_for_metrics(input_data, use_gather_object)
        finally:
            self._drops_copies = False

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Hooks get every model and its weights. The engine saves the trained one regardless."""
        if (engine := self.engine) is None:
            return super().save_state(output_dir, *args, **kwargs)
        models, hooks = self._models, list(self._save_model_state_pre_hook.values())

        def run_hooks(_: object, weights: list[Any], directory: str) -> None:
            # At stage 3 a weight is fetched only if a hook reads it.
            own = engine.module.state_dict(keep_vars=self.document.stage == 3)
            weights.insert(models.index(engine.module), own)
            given = list(models)
            for hook in hooks:
                hook(given, weights, directory)
            weights[:] = [each for each in weights if each is not own]

        own_hooks = {0: run_hooks} if hooks else {}
        with self._without(engine), replacing(self, _save_model_state_pre_hook=own_hooks):
            directory = super().save_state(output_dir, *args, **kwargs)
        engine.save_checkpoint(directory, MODEL_NAME)
        return directory

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Hooks get every model, after the engine has loaded the trained one."""
        if (engine := self.engine) is None:
            return super().load_state(input_dir, *args, **kwargs)  # type: ignore[no-any-return]
        index = self._models.index(engine.module)
        hooks = list(self._load_model_state_pre_hook.values())

        def load(models: list[nn.Module], directory: str) -> None:
            if engine.load_checkpoint(directory, MODEL_NAME)[0] is None:
                raise CheckpointError(f"{directory} has no checkpoint of zerod's or DeepSpeed's")
            models.insert(index, engine.module)
            for hook in hooks:
                hook(models, directory)
            models[:] = [each for each in models if each is not engine.module]

        with self._without(engine), replacing(self, _load_model_state_pre_hook={0: load}):
            super().load_state(input_dir, *args, **kwargs)

    @property
    def model_dtype(self) -> torch.dtype | None:
        """The dtype that models are cast to, if any."""
        if self.document.get("bf16.enabled"):
            return torch.bfloat16
        return torch.float16 if self.document.get("fp16.enabled") else None

    def place_model(self, model: nn.Module, moves: bool = True) -> None:
        if any(engine.module is model for engine in open_engines()):
            return
        if self.document.stage == 3:
            self._idle_engines.append(self._start(model, None))
            return
        self._casts.cast(model, self.model_dtype)
        if self._optimizers:  # No other model can be given one.
            self._casts.forget()
        if moves:
            model.to(self.device)

    @property
    def _readers(self) -> int:
        """How many batches of a loader each step takes."""
        return 1 if self.split_batches else self.num_processes // self.document.tensor_parallel

    def _prepare_device_mesh(self) -> DeviceMesh | None:
        """Returns the mesh by which accelerate's loaders give a group's ranks the same batches."""
        if (size := self.document.tensor_parallel) > 1 and self._mesh is None:
            shape, names = (self.num_processes // size, size), ("dp_replicate", "tp")
            self._mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        return self._mesh

    def _register(self, model: nn.Module) -> None:
        """Registers the model with accelerate, for autocast but without DDP."""
        if model not in self._models:
            if (
                super().prepare_model(model, device_placement=False, evaluation_mode=True)
                is not model
            ):
                raise ConfigError(
                    "zerod.hf supports neither torch_compile nor dynamo_backend; call "
                    "model.compile()"
                )
            vars(model)["_is_accelerate_prepared"] = True

    def _start(self, model: nn.Module, optimizer: Optimizer | None) -> DeepSpeedEngine:
        self.document.fill_sizes(model)
        config = self.document.for_engine()
        earlier = [engine for engine in open_engines() if _hands_over(engine, model)]
        self._idle_engines = [each for each in self._idle_engines if each.zerod_control.is_open]
        return start_engine(model, config, optimizer, predecessors=earlier, ignores_position=True)

    def _need_optimizer(self) -> EngineOptimizer:
        if not self._optimizers:
            raise ConfigError("there is no optimizer: pass it to prepare, with the model")
        return self._optimizers[0]

    def _without(self, engine: DeepSpeedEngine) -> AbstractContextManager[None]:
        """Hides the engine's model and optimizer, so that accelerate handles only the rest."""
        others = [model for model in self._models if model is not engine.module]
        return replacing(self, _models=others, _optimizers=[])


def _hands_over(engine: Engine, model: nn.Module) -> bool:
    """A model that a Trainer has finished with may be wrapped or unwrapped for the next one."""
    if engine.module is model or not engine.zerod_control.has_finished:
        return engine.module is model
    return bool(engine.zerod_control.select(list(model.parameters())))


def refuse_other_backends(*plugins: object) -> None:
    names = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")
    for name in names:
        if os.environ.get(name, "").lower() in ("1", "true"):
            raise ConfigError(f"{name} is set: launch without it, and give zerod the configuration")
    if any(plugins):
        raise ConfigError(
            "zerod.hf takes the place of FSDP and of several DeepSpeed plugins; remove them"
        )
