"""Frameworks that are not edited, on two ranks: zerod's stand-in against DeepSpeed itself."""

import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

from frameworks import (
    SETTINGS,
    STAND_IN,
    assert_same,
    compare_with_deepspeed,
    run_command,
    run_program,
    save_base,
    torchrun,
)
from processes import BIN, free_ports

pytestmark = pytest.mark.timeout(1800)
matrix = pytest.mark.matrix
TRAINERS = {
    "plain": {},
    "lora": {"lora": True},
    "qlora": {"lora": True, "quantized": True},
    "compiled": {"arguments": {"torch_compile": True}},
    "sft": {"trl": "SFT"},
    "dpo": {"trl": "DPO"},
    "grpo": {"trl": "GRPO"},
}


def in_every_setting(case, settings=SETTINGS):
    return {name: SETTINGS[name] | case for name in settings}


def test_a_few_trainers(tmp_path):
    cases = {
        "plain": SETTINGS["stage3-fp32"],
        "qlora": SETTINGS["stage2-bf16"] | TRAINERS["qlora"],
        "grpo": SETTINGS["stage3-fp32"] | TRAINERS["grpo"],
    }
    compare_with_deepspeed("trainer", cases, tmp_path)
    assert (tmp_path / "zerod/plain/whole/checkpoint-3/zero_to_fp32.py").exists()
    assert "loaded in part" not in (tmp_path / "zerod" / "output.txt").read_text()


def test_trainers_8_bit_adamw_is_the_daemons_int8_state(tmp_path):
    plain = SETTINGS["stage2-fp32"]
    cases = {
        "plain": plain,
        "named": plain | {"arguments": {"optim": "adamw_bnb_8bit"}},
        "set": plain | {"config": {"zerod": {"state": "int8"}}},
    }
    # Smaller tensors would stay exact.
    results = run_program([*STAND_IN, BIN / "python"], "trainer", cases, tmp_path, hidden_size=64)
    losses = {name: results[name]["whole"]["loss"] for name in cases}
    assert losses["named"] == losses["set"] != losses["plain"]
    assert_same(results["named"]["resumed"], results["named"]["whole"], 0)


def test_a_few_of_lightning(tmp_path):
    cases = {
        "trainer": SETTINGS["stage3-fp32"],
        "fabric": SETTINGS["stage2-bf16"] | {"fabric": True},
    }
    compare_with_deepspeed("lightning", cases, tmp_path)


def test_trainer_without_a_launcher(tmp_path):
    cases = in_every_setting({}, ["stage2-fp32", "stage3-fp32"])
    ours = run_program([*STAND_IN, BIN / "python"], "trainer", cases, tmp_path / "zerod")
    theirs = run_program(torchrun(1), "trainer", cases, tmp_path / "deepspeed")
    for name in cases:
        for run in ("whole", "resumed"):
            assert_same(ours[name][run], theirs[name]["whole"], 1e-4)


@matrix
@pytest.mark.parametrize("name", TRAINERS)
def test_trainer(tmp_path, name):
    compare_with_deepspeed("trainer", in_every_setting(TRAINERS[name]), tmp_path)


@matrix
def test_trainer_with_tensor_parallelism(tmp_path):
    """The two ranks are one copy of the model, so the peer is DeepSpeed on one rank."""
    plain = in_every_setting({})
    split = {"config": {"tensor_parallel": {"autotp_size": 2}}}
    cases = {name: case | split for name, case in plain.items()}
    ours = run_program([*STAND_IN, *torchrun()], "trainer", cases, tmp_path / "zerod")
    theirs = run_program(torchrun(1), "trainer", plain, tmp_path / "deepspeed")
    for name, case in cases.items():
        for run in ("whole", "resumed"):
            assert_same(ours[name][run], theirs[name]["whole"], 0.03 if case["bf16"] else 1e-4)


@matrix
@pytest.mark.parametrize("case", [{}, {"fabric": True}], ids=["trainer", "fabric"])
def test_lightning(tmp_path, case):
    compare_with_deepspeed("lightning", in_every_setting(case), tmp_path)


@matrix
def test_a_loop_of_accelerate(tmp_path):
    compare_with_deepspeed("accelerate", in_every_setting({}), tmp_path)


@matrix
@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_accelerate_launch(tmp_path, setting):
    def launcher():
        flags = {
            "num_processes": 2,
            "main_process_port": free_ports(1)[0],
            "zero_stage": setting["stage"],
            "zero3_save_16bit_model": "true",
            "mixed_precision": "bf16" if setting["bf16"] else "no",
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.9,
        }
        words = (f"--{name}={value}" for name, value in flags.items())
        return [BIN / "accelerate", "launch", "--use_deepspeed", *words]

    compare_with_deepspeed(
        "accelerate", {"launched": {"bf16": setting["bf16"]}}, tmp_path, launcher
    )


def test_no_rank_holds_a_pretrained_model_at_stage_3(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
    case = SETTINGS["stage3-fp32"] | {"resumes": False}
    cases = {"unmapped": case | {"options": {"disable_mmap": True}, "trains": False}, "large": case}
    seen = run_program([*STAND_IN, *torchrun()], "large_model", cases, tmp_path, **sizes)
    size = (tmp_path / "base" / "model.safetensors").stat().st_size
    for name in cases:
        assert max(seen[name]["whole"]["growth"]) < size / 3, name


def run_llama_factory(prefix, setting, folder, *more):
    programs = Path(os.environ["LLAMA_FACTORY"], "bin")
    save_base(folder / "base")
    rows = [{"text": " ".join(str(4 + i * j % 97) for j in range(15))} for i in range(32)]
    (folder / "rows.json").write_text(json.dumps(rows))
    about = {"rows": {"file_name": "rows.json", "columns": {"prompt": "text"}}}
    (folder / "dataset_info.json").write_text(json.dumps(about))
    config = {
        "bf16": {"enabled": "auto"},
        "zero_optimization": {
            "stage": setting["stage"],
            "reduce_bucket_size": 5000,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
        **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    }
    (folder / "ds.json").write_text(json.dumps(config))
    flags = f"""--model_name_or_path base --stage pt --do_train --finetuning_type full
        --deepspeed ds.json --dataset rows --dataset_dir . --cutoff_len 16 --template empty
        --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 0.01
        --adam_epsilon 1e-4 --optim adamw_torch --max_steps 6 --save_steps 3 --logging_steps 1
        --bf16 {setting["bf16"]} --report_to none --output_dir out --overwrite_output_dir"""
    environ = [f"PATH={programs}:{os.environ['PATH']}", "FORCE_TORCHRUN=1", "NPROC_PER_NODE=2"]
    environ.append(f"MASTER_PORT={free_ports(1)[0]}")
    command = [*prefix, "llamafactory-cli", "train", *flags.split(), *more]
    output = run_command(["env", *environ, *command], folder)
    assert "no trainer" not in output
    logs = json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"]
    seen = {key: [each[key] for each in logs if key in each] for key in ("loss", "grad_norm")}
    return seen | {"weights": load_file(folder / "out" / "model.safetensors")}


@matrix
@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_llama_factory(tmp_path, setting):
    stand_in = ["python", *STAND_IN[1:]]
    ours = run_llama_factory(stand_in, setting, tmp_path / "zerod")
    theirs = run_llama_factory([], setting, tmp_path / "deepspeed")
    assert_same(ours, theirs, 0.03 if setting["bf16"] else 1e-4)
    start = "--resume_from_checkpoint", tmp_path / "zerod" / "out" / "checkpoint-3"
    resumed = run_llama_factory(stand_in, setting, tmp_path / "resumed", *start)
    assert_same(resumed, ours, 4e-3 if setting["bf16"] else 1e-6)
