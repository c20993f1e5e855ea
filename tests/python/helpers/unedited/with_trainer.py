"""transformers' Trainer and those of TRL. FOLDER/base has the pretrained model."""

import os
import random
import signal
from functools import partial

import numpy
import torch
import transformers
from cases import (
    FOLDER,
    RANK,
    SAVED_STEP,
    STEPS,
    reset_accelerate,
    run_cases,
    zero_section,
)
from safetensors.torch import load_file

BASE = str(FOLDER / "base")


class Crash(transformers.TrainerCallback):
    """Kills rank 1 once at each of `places`, which are pairs of an event and a step."""

    def __init__(self, folder, places):
        for event in {event for event, _ in places}:
            steps = [step for each, step in places if each == event]
            setattr(self, event, partial(self._crash, folder / f"crashed-{event}", steps))

    @staticmethod
    def _crash(stem, steps, args, state, control, **_):
        mark = stem.with_suffix(f".{state.global_step}")
        if RANK == 1 and state.global_step in steps and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Augmented(list):
    def __getitem__(self, index):
        ids = [int(torch.randint(4, 101, ())), *super().__getitem__(index)["input_ids"]]
        return {"input_ids": ids, "labels": ids}


SCRIPTS_GENERATOR = numpy.random.default_rng(0)


class WithGenerators(list):
    """It uses one of its own, and a global one."""

    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(RANK)
        drawn = [self.generator.randint(4, 100), int(SCRIPTS_GENERATOR.integers(4, 101))]
        ids = [*drawn, *super().__getitem__(index)["input_ids"]]
        return {"input_ids": ids, "labels": ids}


class Stream(torch.utils.data.IterableDataset):
    """It shuffles, has no length, and ends in the middle of its third step."""

    def __init__(self, rows):
        self._rows = rows[:20]

    def __iter__(self):
        return iter(random.sample(self._rows, len(self._rows)))


class Drawing(Stream):
    """It picks each row with the generator from which dropout draws too."""

    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        left = list(self._rows)
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


def arguments_of(case, folder):
    config = {
        "bf16": {"enabled": "auto"},
        "zero_optimization": zero_section(case["stage"]),
        **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
        **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    }
    return {
        "output_dir": str(folder),
        "deepspeed": config | case.get("config", {}),
        "bf16": case["bf16"],
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.9,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_steps": SAVED_STEP,
        "optim": "adamw_torch",
        "report_to": "none",
        "disable_tqdm": True,
    } | case.get("arguments", {})


def words(*seed, count):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    return torch.randint(4, 101, (count,), generator=generator).tolist()


def text(*seed):
    return " ".join(map(str, words(*seed, count=4 + seed[0] % 3))) + " "


def load_model(case):
    options = {"dtype": torch.bfloat16 if case["bf16"] else torch.float32}
    if case.get("quantized"):
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=options["dtype"],
            bnb_4bit_quant_storage=options["dtype"],
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, **options)
    if not case.get("lora"):
        return model
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))


def make_plain(case, arguments):
    arguments = transformers.TrainingArguments(**arguments)
    rows = [{"input_ids": (ids := words(i, count=10)), "labels": ids} for i in range(32)]
    kinds = {"rows": list, "augmented": Augmented, "generators": WithGenerators, "stream": Stream}
    kinds["drawing"] = Drawing
    data = kinds[case.get("data", "rows")](rows)
    return transformers.Trainer(load_model(case), arguments, train_dataset=data)


def make_of_trl(case, arguments):
    import datasets
    import trl

    kind, more = case["trl"], {}
    rows = [{"prompt": text(i, 0)} for i in range(32)]
    for i, row in enumerate(rows):
        if kind == "SFT":
            row["completion"] = text(i, 1)
        elif kind == "DPO":
            row |= {"chosen": text(i, 1), "rejected": text(i, 2)}
    if kind == "GRPO":
        arguments |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.04}
        more["reward_funcs"] = reward
    arguments["model_init_kwargs"] = {"dtype": "bfloat16" if case["bf16"] else "float32"}
    return getattr(trl, f"{kind}Trainer")(
        BASE,
        args=getattr(trl, f"{kind}Config")(**arguments),
        train_dataset=datasets.Dataset.from_list(rows),
        **more,
    )


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def run(case, folder, resumes):
    reset_accelerate()
    folder.mkdir(exist_ok=True)
    out = folder / ("resumed" if resumes else "whole")
    trainer = (make_of_trl if "trl" in case else make_plain)(case, arguments_of(case, out))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Crash(folder, case.get("crashes", [])))
    trainer.train(str(folder / "whole" / f"checkpoint-{SAVED_STEP}") if resumes else None)
    trainer.save_model(str(out / "final"))
    trainer.accelerator.wait_for_everyone()
    logs = [line for line in trainer.state.log_history if "loss" in line]
    return {
        "logs": logs,
        **{key: [line[key] for line in logs] for key in ("loss", "grad_norm", "learning_rate")},
        "weights": load_file(next((out / "final").glob("*.safetensors"))),
    }


run_cases(run)
