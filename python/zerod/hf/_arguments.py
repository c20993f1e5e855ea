"""`TrainingArguments`, and what they say of a configuration's values."""

import json
import os
from dataclasses import dataclass
from typing import Any

import transformers

from zerod._compat.transformers.optim_names import asks_for_int8
from zerod._config.reading import read
from zerod._launch.ranks import Launch
from zerod.hf._document import NODE_LOCAL, Document

DEFAULT_CONFIG = {"zero_optimization": {"stage": 2}}


class _BeforeItsBase(type):
    """In a subclass's method resolution order, puts each class of this file directly before the
    class of transformers that it is named after, in whatever order the bases were written.

    A dataclass takes every field from the first base that has it, even if that base only inherits
    it. Ahead of another library's arguments, these classes would reset that library's defaults.
    """

    def mro(cls) -> list[type]:
        order = super().mro()
        for own in [base for base in order[1:] if base.__module__ == __name__]:
            order.remove(own)
            order.insert(order.index(getattr(transformers, own.__name__)), own)
        return order


@dataclass
class TrainingArguments(transformers.TrainingArguments, metaclass=_BeforeItsBase):  # type: ignore[misc]
    """`deepspeed` is read by zerod, and DeepSpeed need not be installed.

    It combines with another library's arguments: `class Mine(TrainingArguments, trl.DPOConfig)`.
    """

    def __post_init__(self) -> None:
        source: Any = self.deepspeed
        if isinstance(source, str) and source.lstrip().startswith("{"):
            source = json.loads(source)
        self.deepspeed: Any = None
        Launch.discover(os.environ)  # It tells accelerate of Slurm's or MPI's ranks.
        super().__post_init__()
        make_document(self, source)  # This refuses a bad one before a model is loaded.
        self.deepspeed = source


@dataclass
class Seq2SeqTrainingArguments(transformers.Seq2SeqTrainingArguments, TrainingArguments):  # type: ignore[misc]
    """For `Seq2SeqTrainer`."""


def make_document(args: Any, source: object) -> Document:
    """Fills in all but the schedule's lengths and the sizes that depend on the model."""
    document = Document(source or DEFAULT_CONFIG)
    micro_batch, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    copies = max(1, args.world_size // document.tensor_parallel)
    precision = "fp16" if args.fp16 or args.fp16_full_eval else None
    document.match_precision("{}", "bf16" if args.bf16 or args.bf16_full_eval else precision)
    document.match(
        {
            "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", micro_batch),
            "gradient_accumulation_steps": ("gradient_accumulation_steps", accumulation),
            "train_batch_size": ("the arguments' total", micro_batch * accumulation * copies),
            "gradient_clipping": ("max_grad_norm", args.max_grad_norm or 0),
        },
        adds=True,
    )
    document.match(
        {
            "optimizer.params.lr": ("learning_rate", args.learning_rate),
            "optimizer.params.betas": (
                "adam_beta1 and adam_beta2",
                [args.adam_beta1, args.adam_beta2],
            ),
            "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
            "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
            "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
        }
    )
    document.fill({"scheduler.params.warmup_min_lr": 0})
    if asks_for_int8(args, read(source or DEFAULT_CONFIG)):
        document.put("zerod.state", "int8")
    if args.save_on_each_node:
        document.put(NODE_LOCAL, True)
    return document
