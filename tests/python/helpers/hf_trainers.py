"""Small Trainers, the stock one and zerod's, and their data."""

import peft
import torch
import transformers

import zerod.hf
from llamas import make_model, make_sample
from models import RELEASE_ALL

# With two ranks or one, an epoch is two whole windows of 8 and a short one.
TRAIN, EVAL = [make_sample(i) for i in range(20)], [make_sample(-1, i) for i in range(7)]
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "num_train_epochs": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.1,
    "max_grad_norm": 0.9,
    "warmup_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
}
AUTO = {
    "bf16": {"enabled": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def config_of(stage, **more):
    return AUTO | {"zero_optimization": RELEASE_ALL if stage == 3 else {"stage": stage}} | more


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))


def _metrics(prediction):
    return {"rows": len(prediction.predictions), "mean": float(prediction.predictions.mean())}


def make_trainer(out, config=None, model=None, copies=1, optimizers=(None, None), **more):
    """The stock one, without a `config`."""
    package, given = (transformers, {}) if config is None else (zerod.hf, {"deepspeed": config})
    values = ARGUMENTS | {"gradient_accumulation_steps": 4 // copies} | given | more
    trainer = package.Trainer(
        make_model() if model is None else model,
        package.TrainingArguments(str(out), **values),
        train_dataset=TRAIN,
        eval_dataset=EVAL,
        compute_metrics=_metrics,
        optimizers=optimizers,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line]
