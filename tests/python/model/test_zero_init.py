"""Creating a job for a model that no process ever holds."""

import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn

import zerod
from heavy import MIB, resident_bytes
from models import Causal, Outsiders, stage3
from oracle import Language, assert_same, make_config, tokens, train
from processes import together
from zerod._model.lazy import LazyTensor


def unusual():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    model = nn.ModuleDict({"copies": nn.TransformerEncoder(layer, 3)})
    model["padded"] = nn.Embedding(100, 64, padding_idx=3)
    model["given"] = nn.ParameterList([torch.randn(80, 80) / 7, torch.randn(80, 80).t()])
    model["redone"] = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))
    nn.init.trunc_normal_(model["redone"][0].weight, std=0.02)
    nn.init.orthogonal_(model["redone"][1].weight)
    nn.init.normal_(model["redone"][2].weight, generator=torch.Generator().manual_seed(5))
    model["redone"][3].weight.data = torch.rand(70, 64)
    model["redone"][4].weight.data /= model["copies"].layers[0].linear1.weight.norm().item()
    sources = [torch.empty(64, 64) for _ in range(8)]
    model["aliased"] = nn.ParameterList(map(nn.Parameter, sources))
    for source, parameter in zip(sources, model["aliased"], strict=True):
        nn.init.normal_(parameter)
        source.mul_(0.01)
    for name in ("weight_norm", "spectral_norm", "orthogonal"):
        model[name] = getattr(nn.utils.parametrizations, name)(nn.Linear(64, 64))
    model["turned"] = nn.ParameterList([nn.Parameter(nn.Linear(64, 80).weight.detach().t())])
    for row in range(64):
        model["redone"][5].weight.data[row].normal_()
    return model


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "build",
    [Language, Outsiders, unusual, lambda: Language().bfloat16(), lambda: Causal("mixtral")],
)
def test_init_gives_the_values_of_a_plain_construction(attach, build, stage):
    expected, next_number = build().state_dict(), torch.rand(1)
    with zerod.zero.Init():
        model = build()
    assert any(isinstance(parameter, LazyTensor) for parameter in model.parameters())
    assert_same(model.state_dict(), expected)
    engine = attach(model, stage3() if stage == 3 else make_config())
    assert torch.rand(1) == next_number
    assert_same(engine.module.state_dict(), expected)
    assert stage == 3 or {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def test_init_takes_deepspeeds_arguments():
    with zerod.zero.Init(enabled=False, config_dict_or_path={}):
        assert type(nn.Linear(64, 64).weight) is nn.Parameter
    with zerod.zero.Init(dtype=torch.bfloat16), zerod.zero.Init():
        assert nn.Linear(64, 64).weight.dtype == torch.bfloat16
    assert type(weight := nn.Linear(64, 64).weight) is nn.Parameter
    assert weight.dtype == torch.float32
    with pytest.raises(zerod.ConfigError, match="does not take mpu="):
        zerod.zero.Init(mpu=object())


def test_gathered_parameters_work_before_there_is_a_job(attach):
    with zerod.zero.Init():
        model = Language()
    with zerod.zero.GatheredParameters(model.frozen.weight, modifier_rank=0):
        model.frozen.weight.numpy()[:] = 3
    assert attach(model, stage3()).full_state_dict()["frozen.weight"].eq(3).all()


def test_a_full_temporary_directory_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(zerod.ZerodError, match=r"absent.*set TMPDIR"), zerod.zero.Init():
        nn.ParameterList([torch.ones(100, 100)])


def wide():
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(100)))  # 400 MiB.


def train_wide(state, files):
    """Returns how far this process grew."""
    engine, *_ = zerod.initialize(model=nn.Linear(1, 1), config=make_config())
    engine.backward(engine(torch.ones(1)))
    engine.step()
    engine.close()
    before_bytes = resident_bytes("self")
    with zerod.zero.Init():
        model = wide()
    if files is not None:
        zerod.zero.load_safetensors(model, files)
    config = stage3(prefetch_bucket_size=2**21) | {
        "optimizer": {"type": "SGD", "params": {"lr": 1}}
    }
    engine, *_ = zerod.initialize(model=model, config=config)
    for _ in range(2):
        engine.backward(engine(torch.ones(1024)).sum())
        assert engine.step().outcome == "applied"
    return resident_bytes("self") - before_bytes


@pytest.mark.parametrize("from_files", [False, True])
def test_no_trainer_ever_holds_the_model(launch, tmp_path, from_files):
    if from_files:
        state = {f"{i}.weight": torch.eye(1024) for i in range(100)}
        safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    grown = together(launch(2), train_wide, tmp_path if from_files else None)
    assert max(grown) < 150 * MIB


@pytest.mark.parametrize("building", [zerod.zero.Init, lambda: torch.device("meta")])
@pytest.mark.parametrize("part", ["lm", "lm.transformer"])
def test_loading_what_transformers_saved(attach, tmp_path, building, part):
    source = Causal("gpt2")
    for parameter in source.parameters():
        parameter.data += 0.01
    source.get_submodule(part).save_pretrained(tmp_path, max_shard_size="100kB")
    with building():
        model = Causal("gpt2")
    assert zerod.zero.load_safetensors(model.lm, tmp_path) == ([], [])
    engine = attach(model, stage3(param_persistence_threshold=100))
    assert_same(engine.full_state_dict(), source.state_dict())
    assert train(engine, [tokens(0)]).outcome == "applied"
    with pytest.raises(zerod.ConfigError, match=r"comes before zerod\.initialize"):
        zerod.zero.load_safetensors(model.lm, tmp_path)


def test_a_mixture_of_experts_loads_under_its_own_names(attach, tmp_path):
    source = Causal("mixtral")
    source.lm.lm_head.weight.data += 1
    with zerod.zero.Init():
        model = Causal("mixtral")
    source.lm.save_pretrained(tmp_path, save_original_format=False)
    zerod.zero.load_safetensors(model.lm, tmp_path)
    assert_same(attach(model, stage3()).full_state_dict(), source.state_dict())


def test_a_buffer_that_no_file_has_cannot_stay_on_the_meta_device(attach):
    model = nn.Linear(2, 2)
    model.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(zerod.ConfigError, match="table is on the meta device"):
        attach(model)


def test_files_that_do_not_fit_are_refused_and_change_nothing(attach, tmp_path):
    with zerod.zero.Init():
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    before, file = copy.deepcopy(model.state_dict()), tmp_path / "model.safetensors"
    ones = {"0.weight": torch.ones(64, 64)}
    for make, message in [
        (lambda: None, r"cannot read .*model\.safetensors"),
        (lambda: file.write_text("junk"), "cannot read"),
        (lambda: safetensors.torch.save_file(ones, file), r"lacks 0\.bias, 1\.weight"),
        (lambda: safetensors.torch.save_file(ones | {"1.bias": torch.ones(3)}, file), r"is \[3\]"),
        (lambda: (tmp_path / "model.safetensors.index.json").write_text(json.dumps([])), "index"),
    ]:
        make()
        with pytest.raises(zerod.CheckpointError, match=message):
            zerod.zero.load_safetensors(model, tmp_path)
        assert_same(model.state_dict(), before)

    safetensors.torch.save_file(ones | {"other": torch.ones(1)}, file)
    missing, unexpected = zerod.zero.load_safetensors(model, file, strict=False)
    assert (len(missing), unexpected) == (3, ["other"])
    file.write_text("replaced")
    with pytest.raises(zerod.CheckpointError, match="has changed since"):
        attach(model, stage3())
