import base64
import copy
import json
import re
from dataclasses import replace

import pytest
import torch

from deployed import CHECKOUT
from zerod._config import Component, LossScaleConfig, load_config
from zerod._config.keys import KEYS, Honoured, NoEffect, Refused
from zerod._config.types import Reports, Stage3, Teamwork
from zerod.errors import ConfigError


def load(source, world_size=1, **environ):
    return load_config(source, world_size=world_size, environ=environ)


def refusal(source, **arguments):
    with pytest.raises(ConfigError) as caught:
        load(source, **arguments)
    return str(caught.value)


def nested(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return value


@pytest.mark.parametrize(
    ("offload", "own", "has_gpu", "expected"),
    [
        ({"device": "cpu", "ratio": 0.25}, {}, True, ("gpu", 0.75, False)),
        ({"device": "cpu", "ratio": 1}, {}, True, ("cpu", 0, False)),
        ({"device": "cpu", "ratio": 0.25}, {}, False, ("cpu", 0, True)),
        ({"device": "cpu", "ratio": 0.25}, {"gpu_memory": "1GiB"}, True, ("gpu", 1, True)),
        ({"device": "nvme", "nvme_path": "/x", "ratio": 0.25}, {}, True, ("nvme", 0, True)),
        ({"device": "none", "ratio": 0.25}, {}, True, ("gpu", 1, True)),
    ],
)
def test_a_ratio_leaves_the_rest_to_the_gpus_or_is_reported(offload, own, has_gpu, expected):
    source = {"zero_optimization": {"stage": 2, "offload_optimizer": offload}, "zerod": own}
    config = load_config(source, world_size=1, environ={}, has_gpu=lambda: has_gpu)
    is_reported = "zero_optimization.offload_optimizer.ratio" in config.no_effect
    assert (config.tier, config.gpu_share, is_reported) == expected


def test_defaults():
    assert vars(load({})) == {
        "credential_files": ("",) * 6,
        "stage": 0,
        "stage3": None,
        "team": "none",
        "teamwork": Teamwork(5 * 10**8, 5 * 10**8, torch.float32, overlaps=False),
        "team_is_optional": True,
        "on_gpu": False,
        "gpu_share": 0,
        "state": "fp32",
        "gpu_memory_bytes": None,
        "cuda_ipc": True,
        "tier": "cpu",
        "nvme_path": None,
        "periodic_save": None,
        "world_size": 1,
        "dtype": None,
        "auto_cast": False,
        "autocast_dtype": None,
        "loss_scale": LossScaleConfig(dynamic=False, initial=1),
        "gradient_clipping": 1.0,
        "has_gradient_clipping": False,
        "gradient_accumulation_steps": 1,
        "manages_accumulation": True,
        "train_batch_size": None,
        "train_micro_batch_size_per_gpu": None,
        "optimizer": None,
        "scheduler": None,
        "address": None,
        "job": None,
        "elastic": False,
        "deterministic": False,
        "loader": None,
        "transport": "auto",
        "min_trainers": None,
        "replicas": 1,
        "overlap_step": False,
        "step_timeout_s": 1800,
        "tensor_parallel": 1,
        "reports": Reports(0, False, {}),
        "prefers_universal": False,
        "node_local_storage": False,
        "left_to_auto": (),
        "no_effect": (),
        "gathers_on_save": True,
    }


def test_values_arrive_and_the_source_is_untouched():
    ours = {
        "address": "a:1,b:2",
        "job": "run",
        "elastic": True,
        "transport": "grpc",
        "min_trainers": 3,
        "step_timeout_s": 2.5,
    }
    source = {
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "fp16": {
            "enabled": True,
            "auto_cast": True,
            "initial_scale_power": 8,
            "loss_scale_window": 5,
            "hysteresis": 3,
            "consecutive_hysteresis": True,
            "min_loss_scale": 2,
        },
        "optimizer": {"type": "adamw", "params": {"lr": 1e-4, "betas": [0.8, 0.9]}},
        "scheduler": {"type": "StepLR", "params": {"step_size": 3}},
        "zerod": ours,
    }
    original = copy.deepcopy(source)
    config = load(source)
    assert source == original
    assert (config.stage, config.dtype, config.auto_cast) == (2, torch.float16, True)
    assert config.gradient_clipping == 0
    assert config.loss_scale == LossScaleConfig(True, 256, 5, 3, True, 2)
    assert config.optimizer == Component("AdamW", {"lr": 1e-4, "betas": (0.8, 0.9)})
    assert config.scheduler == Component("StepLR", {"step_size": 3})
    assert {name: getattr(config, name) for name in ours} == ours
    assert config.no_effect == ()


HJSON = """{
  // größe
  train_batch_size: 8e0
  "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8, "sub_group_size": 1e12,},
  optimizer: {
    type: AdamW
    params: {lr: 3e-5}  # no commas
  }
}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_are_hjson(tmp_path, encoding, newline):
    path = tmp_path / "config.json"
    path.write_bytes(HJSON.replace("\n", newline).encode(encoding))
    config = load(path)
    assert config == load(str(path))
    assert (config.stage, config.train_batch_size) == (2, 8)
    assert config.optimizer == Component("AdamW", {"lr": 3e-5})


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (b"", "is empty"),
        (b"[1]", "one JSON object"),
        (b'{\n"fp16": {"enabled": true}\n', "line 3"),
        (b"{/* never closed", "config.json"),
        (b'{"a": ' + b"[" * 5000, "config.json"),
        (b'{"fp16": {"enabled": true, "enabled": false}}', "fp16.enabled more than once"),
        (b"{\n// gr\xf6\xdfe\n}", "line 2: not UTF-8"),
        (b" " * (2 << 20), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, contents, expected):
    path = tmp_path / "config.json"
    path.write_bytes(contents)
    assert expected in refusal(path)


def test_a_configuration_may_be_in_base64():
    source = {"train_batch_size": 8, "tensorboard": {"enabled": True, "job_name": "???>>>"}}
    assert load(base64.urlsafe_b64encode(json.dumps(source).encode()).decode()) == load(source)


def test_a_tensor_parallel_group_counts_once_and_needs_what_it_needs():
    split = {"tensor_parallel": {"autotp_size": 2}}
    config = load(split | batch_keys((24, 4, None)), world_size=4)
    assert (config.tensor_parallel, config.gradient_accumulation_steps) == (2, 3)
    assert load(split | batch_keys((24, 4, 3)), world_size=None).world_size == 4
    as_accelerate_counts = load(split | batch_keys((16, 4, 1)), world_size=4)
    assert as_accelerate_counts == load(split | batch_keys((8, 4, 1)), world_size=4)
    for more, expected in [
        (batch_keys((12, 4, 1)), "the number of tensor-parallel groups is 2"),
        ({"zerod": {"team": "host"}}, "remove zerod.team"),
        ({"zerod": {"deterministic": True}}, "needs lone trainers"),
    ]:
        assert expected in refusal(split | more, world_size=4)


def test_bad_sources(tmp_path):
    assert "absent.json': No such file" in refusal(tmp_path / "absent.json")
    assert "Is a directory" in refusal(tmp_path)
    assert "a dict or the path" in refusal(None)


def batch_keys(sizes):
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return dict(zip(names, sizes, strict=True))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((24, 4, 3), (24, 4, 3)),
        ((24, 4, None), (24, 4, 3)),
        ((24, 4, "auto"), (24, 4, 3)),
        ((24, None, 3), (24, 4, 3)),
        ((None, 4, 3), (24, 4, 3)),
        ((24, None, None), (24, 12, 1)),
        ((None, 4, None), (8, 4, 1)),
        ((None, None, 3), (None, None, 3)),
        (("auto", "auto", 3), (None, None, 3)),
    ],
)
def test_batch_sizes(given, expected):
    config = load(batch_keys(given), world_size=2)
    assert batch_keys(expected).items() <= vars(config).items()


@pytest.mark.parametrize("given", [(24, 4, 2), (25, 4, None), (4, 4, None), (1, None, None)])
def test_batch_sizes_that_do_not_multiply(given):
    message = refusal(batch_keys(given), world_size=2)
    assert f"train_batch_size is {given[0]}" in message
    assert "trainers is 2" in message


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("zero_optimization.stage", 4, "is 4: expected 0, 1, 2 or 3"),
        ("zero_optimization.stage", "2", 'is "2": expected 0, 1, 2 or 3'),
        ("zero_optimization.stage", True, "is true: expected 0, 1, 2 or 3"),
        ("zero_optimization.reduce_bucket_size", -1, "is -1: expected a whole number"),
        ("zero_optimization.offload_optimizer.device", "nvme", 'is "nvme", but zero_opt'),
        ("zero_optimization.offload_optimizer.nvme_path", 3, "is 3: expected the path"),
        ("zero_optimization.zero_quantized_gradients", True, "is true: not supported"),
        ("zero_optimization.zenflow", 4, "is 4: expected an object"),
        ("train_batch_size", 1.5, "is 1.5: expected a whole number of at least 1"),
        ("train_batch_size", 10**400, "is 1000"),
        ("gradient_clipping", float("nan"), "is NaN: expected a number of at least 0"),
        ("gradient_clipping", "auto", 'is "auto"'),
        ("gradient_accumulation_steps", "auto", 'is "auto"'),
        ("gradient_allreduce_op", "sum", 'is "sum": not supported'),
        ("fp16", True, 'is true: expected an object, {"enabled": true}'),
        ("fp16.enabled", "false", 'is "false": expected true or false'),
        ("fp16.enabled", 2, "is 2: expected true or false"),
        ("torch_autocast.dtype", "fp32", 'is "fp32": expected "bfloat16" or "float16"'),
        ("amp", {"enabled": True}, 'is {"enabled": true}: not supported'),
        ("optimizer.type", "OneBitAdam", 'is "OneBitAdam": expected "Adam", "AdamW", "SGD", "L'),
        ("optimizer.params.lr", "auto", 'is "auto"'),
        ("optimizer.params.betas", [0.9, 1], "is [0.9, 1]: expected two numbers"),
        ("optimizer.params.max_grad_norm", 1, "is 1: gradient_clipping"),
        ("scheduler.type", "warmuplr", 'is "warmuplr": expected "WarmupLR", '),
        ("scheduler.params.warmup_max_lr", "auto", 'is "auto", which only Hugging Face can'),
        ("steps_per_print", 0.5, "is 0.5: expected a whole number"),
        ("tensor_parallel.autotp_size", 2, "is 2, which does not divide the launch's 1"),
        ("zerod.transport", "nccl", 'is "nccl", but this trainer is not on a GPU'),
        ("zerod.team", "node", 'is "node": expected "auto", "none", "host" or "world"'),
        ("zerod.loader.workers", -1, "is -1"),
        ("zerod.replicas", 9, "is 9: expected a whole number"),
        ("zerod.checkpoint", "out", 'is "out": expected an object'),
        ("zerod.checkpoint.keep", 0, "is 0: expected a whole number"),
        ("zerod.step_timeout_s", 0, "is 0: expected a number above 0"),
        ("zerod.address", "", 'is "": expected a string'),
    ],
)
def test_a_refusal_names_the_path_and_the_value(path, value, expected):
    assert refusal(nested(path, value)).startswith(f"{path} {expected}")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": True}}, "the same key"),
        ({"fp16": {"enabled": True, "min_loss_scale": 2**17}}, "fp16.min_loss_scale is 131072"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.type is missing"),
        ({"optimizer": {"type": "SGD", "params": {"eps": 1}}}, "eps is not an argument of SGD"),
        ({"zerod": {"job": "run"}}, "set zerod.address"),
    ],
)
def test_keys_that_conflict(source, expected):
    assert expected in refusal(source)


def test_all_problems_are_reported_at_once():
    source = {
        "optimizer": {"params": {"freeze_step": 1}, "type": "OneBitLamb"},
        "zerod": {"replicas": 0},
    }
    lines = refusal(source).splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["optimizer.type", "zerod.replicas"]


def test_what_is_switched_off_is_accepted():
    source = {
        "fp16": {"enabled": False, "fp16_master_weights_and_grads": True},
        "bf16": {"enabled": "auto"},
        "hybrid_engine": {"enabled": False, "max_out_tokens": 512},
        "tensorboard": {"enabled": False, "output_path": "logs"},
        "compression_training": {"row_pruning": {"shared_parameters": {"enabled": False}}},
        "tensor_parallel": {"autotp_size": 1},
        "scheduler": {},
        "zero_optimization": {"offload_optimizer": None, "zero_quantized_weights": False},
        "zerod": {"team": "auto", "replicas": 1, "deterministic": False, "checkpoint": None},
    }
    assert replace(load(source), left_to_auto=()) == load({})


def test_keys_without_effect_are_listed_as_spelt():
    source = {
        "dump_state": True,
        "aio": {"queue_depth": 8},
        "zero_optimization": {"stage": 1, "stage3_max_live_parameters": 1e9},
        "fp16": {"enabled": True, "loss_scale": 128, "hysteresis": 4},
        "optimizer": {"type": "AdamW", "params": {"adam_w_mode": False}},
    }
    config = load(source)
    assert config.loss_scale == LossScaleConfig(dynamic=False, initial=128)
    assert config.no_effect == (
        "dump_state",
        "aio",
        "fp16.hysteresis",
        "optimizer.params.adam_w_mode",
        "zero_optimization.stage3_max_live_parameters",
    )


@pytest.mark.parametrize(
    "given, elements, expected",
    [
        (None, 10**6, 2**24),
        (None, 48 * 10**8, 10**8),
        ("auto", 48 * 10**8, 10**8),
        (5e8, 48 * 10**8, 10**8),
        (5e7, 48 * 10**8, 5 * 10**7),
        (None, 70 * 10**9, 2**28),
    ],
)
def test_a_teams_buckets_follow_the_model(given, elements, expected):
    zero = {"reduce_bucket_size": given, "allgather_bucket_size": given}
    config = load({"zero_optimization": zero, "zerod": {"team": "world"}})
    teamwork = config.teamwork.sized_for(elements)
    assert (teamwork.reduce_bucket, teamwork.gather_bucket) == (expected, expected)


def test_the_keys_of_stage_3_and_of_teams_hold_only_there():
    zero = {"stage3_max_live_parameters": 5, "reduce_bucket_size": 7}
    zero["offload_param"] = {"device": "nvme", "nvme_path": "/disk"}
    source = {"zero_optimization": zero, "communication_data_type": "bf16"}
    config = load(source)
    assert (config.tier, len(config.no_effect)) == ("cpu", 5)
    zero["stage"] = 3
    config = load(source | {"zerod": {"team": "host"}})
    assert config.stage3 == Stage3(10**5, 2**63, 5 * 10**7, 5, 10**9, offloads=True)
    assert config.teamwork.sized_for(1) == Teamwork(7, 2**24, torch.bfloat16, overlaps=False)
    assert (config.tier, config.nvme_path, config.no_effect) == ("nvme", "/disk", ())
    del zero["offload_param"]["nvme_path"]
    assert "offload_param.nvme_path is missing" in refusal(source)


def test_legacy_spellings():
    config = load({"zero_optimization": True, "bfloat16": {"enabled": True}})
    assert (config.stage, config.dtype) == (1, torch.bfloat16)
    assert config.loss_scale == LossScaleConfig()


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("zero_optimization.stgae", "zero_optimization.stage"),
        (
            "zero_optimization.offload_optimizer.devise",
            "zero_optimization.offload_optimizer.device",
        ),
        ("zero_optimization.gradient_clipping", "gradient_clipping"),
        ("optimizer.lr", "optimizer.params.lr"),
        ("fp16.enable", "fp16.enabled"),
        ("aio.queue_dept", "aio.queue_depth"),
        ("zerod.adress", "zerod.address"),
        ("zero_optimisation", "zero_optimization"),
        ("gradient_clip", "gradient_clipping"),
        ("FP16", "fp16"),
        ("bf61", "bf16"),
    ],
)
def test_a_misspelt_key_is_refused_with_a_suggestion(path, meant):
    assert refusal(nested(path, 1)) == f"unknown key {path}: did you mean {meant}?"


def test_other_unknown_keys(caplog):
    assert "fp16 takes auto_cast, " in refusal({"fp16": {"zzz": 1}})
    assert "an object of its own" in refusal({"zerod.elastic": True})
    assert load({"dataset_name": "wiki"}) == load({})
    assert [(r.levelname, "dataset_name" in r.message) for r in caplog.records] == [
        ("WARNING", True)
    ]


def test_dotted_keys_at_the_top_are_ignored_as_deepspeed_ignores_them(caplog):
    of_trl = "zero_optimization.reduce_bucket_size", "zero_optimization.stage3_prefetch_bucket_size"
    assert load(dict.fromkeys(of_trl, 64)) == replace(load({}), no_effect=of_trl)
    assert not caplog.records
    assert load({"zero_optimization.stage": 2}) == load({})
    assert "zero_optimization.stage: write each part of the path as an object" in caplog.text


@pytest.mark.parametrize("flag", [False, True])
def test_1_and_0_stand_for_true_and_false(flag):
    def written_with(value, off):
        sections = {"bf16": {"enabled": value}, "fp16": {"enabled": off}, "amp": {"enabled": off}}
        return load(
            {"wall_clock_breakdown": value, "zero_allow_untested_optimizer": value} | sections
        )

    assert written_with(int(flag), 0) == written_with(flag, False)
    assert written_with(int(flag), 0).reports.wall_clock is flag


def test_zerods_loader_needs_managed_accumulation():
    source = {"train_batch_size": 4, "managed_gradient_accumulation": False}
    with pytest.raises(ConfigError, match="zerod's loader ends the steps"):
        load_config(source, world_size=1, environ={}, has_data=True)


def test_the_environment_overrides_the_file():
    source = {"zerod": {"address": "a:1", "job": "old", "transport": "shm"}}
    config = load(source, ZEROD_ADDRESS="b:2", ZEROD_JOB="new", ZEROD_TRANSPORT="grpc")
    assert (config.address, config.job, config.transport) == ("b:2", "new", "grpc")
    assert load(source, ZEROD_ADDRESS="") == load(source)
    assert load({"zerod": {"job": "run"}}, ZEROD_ADDRESS="b:2").job == "run"
    assert refusal({}, ZEROD_TRANSPORT="tcp").startswith('ZEROD_TRANSPORT is "tcp": expected')
    assert load(source, ZEROD_TOKEN_FILE="/token").credential_files.token_file == "/token"


def test_a_daemons_setting_has_an_effect_only_if_the_launcher_has_read_it():
    offload = {"offload_optimizer": {"device": "nvme", "nvme_path": "disk"}}
    for flag, ignored in [("", 1), ("1", 0)]:
        environ = {"ZEROD_ADDRESS": "a:1", "ZEROD_READ_BY_LAUNCHER": flag}
        config = load_config({"zero_optimization": offload}, world_size=1, environ=environ)
        assert (config.tier, len(config.no_effect)) == ("nvme", ignored)


def test_the_documentation_lists_every_key_in_its_class():
    page = (CHECKOUT / "docs" / "configuration.md").read_text()
    table = page.split("## Every key")[1]
    documented = []
    for row in re.findall(r"^\| (?:`.*|top level.*)", table, re.MULTILINE):
        section, *cells = row.split("|")[1:-1]
        prefix = "".join(f"{name}." for name in re.findall("`(.+?)`", section))
        for kind, cell in zip((Honoured, NoEffect, Refused), cells, strict=True):
            documented += [(prefix + name, kind) for name in re.findall("`(.+?)`", cell)]
    assert dict(documented) == {path: type(key) for path, key in KEYS.items()}
    assert len(documented) == len(KEYS)
