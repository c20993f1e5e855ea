"""Hugging Face's Trainer and Accelerator, with zerod in DeepSpeed's place."""

from zerod.hf import _versions

_versions.check()

# Without DeepSpeed, accelerate.utils does not export these.
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler  # noqa: E402

from zerod._compat.transformers.pretrained import from_pretrained  # noqa: E402
from zerod.hf._accelerate import Accelerator  # noqa: E402
from zerod.hf._arguments import Seq2SeqTrainingArguments, TrainingArguments  # noqa: E402
from zerod.hf._trainer import Seq2SeqTrainer, Trainer  # noqa: E402

__all__ = [
    "Accelerator",
    "DummyOptim",
    "DummyScheduler",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainingArguments",
    "from_pretrained",
]
