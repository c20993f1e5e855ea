"""Weights for other programs: `zeroctl export` and `save_16bit_model`."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import disk_faults
import zerod
from checkpoint_files import flip_a_bit, names_in
from oracle import Dot, Language, assert_same, make_config, tokens, train
from processes import BIN, run


def export(*arguments, **options):
    return run(BIN / "zeroctl", "export", *arguments, **options)


def test_from_pretrained_loads_an_export(attach, tmp_path):
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=500, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    engine = attach(GPT2LMHeadModel(config))
    batch = torch.arange(16)[None]
    engine.backward(engine(input_ids=batch, labels=batch).loss)
    engine.step()
    engine.save_checkpoint(tmp_path / "run")
    out = tmp_path / "out"
    for dtype, flags, files in [
        (torch.float32, [], 1),
        (torch.bfloat16, ["--dtype", "bfloat16", "--max-shard-size", "40KB"], 4),
        (torch.float16, ["--dtype", "float16"], 1),
    ]:
        result = export(tmp_path / "run", out, *flags)
        assert result.returncode == 0, result.stderr
        assert len(list(out.glob("*.safetensors"))) == files
        assert len(names_in(out)) == 2 + files + (files > 1)
        model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
        assert not any(report.values()) and model.dtype == dtype
        expected = {key: value.to(dtype) for key, value in engine.full_state_dict().items()}
        assert_same(model.state_dict(), expected)


def contents(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "adapter_model.safetensors",
        "adapter_config.json",
    ],
)
def test_weights_that_no_export_wrote_are_never_replaced(attach, tmp_path, name):
    attach(Dot(a=torch.ones(2))).save_checkpoint(tmp_path)
    out = tmp_path / "out"
    assert export(tmp_path, out).returncode == 0
    for write in (lambda file: save_file({"a": torch.zeros(2)}, file), lambda file: file.touch()):
        (out / name).unlink(missing_ok=True)
        write(out / name)
        before = contents(out)
        result = export(tmp_path, out)
        assert result.returncode == 1 and f"{name} is not from an export" in result.stderr
        assert contents(out) == before


def test_the_users_configuration_and_other_files_stay(attach, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    attach(GPT2LMHeadModel(config)).save_checkpoint(tmp_path, "gpt2")
    attach(Dot(a=torch.ones(2))).save_checkpoint(tmp_path, "dot")
    out = tmp_path / "out"
    assert export(tmp_path / "gpt2", out).returncode == 0
    (out / "config.json").write_text((out / "config.json").read_text() + "\n")
    (out / "best.safetensors").write_bytes((out / "model.safetensors").read_bytes())
    mine = {name: contents(out)[name] for name in ("best.safetensors", "config.json")}
    result = export(tmp_path / "gpt2", out)
    assert result.returncode == 0 and "config.json is yours" in result.stderr
    assert export(tmp_path / "dot", out).returncode == 0
    assert names_in(out) == [*mine, "model.safetensors"]
    assert mine.items() <= contents(out).items()


def test_complex128_is_saved_exactly_and_exported_only_if_it_may_be_rounded(attach, tmp_path):
    def build(values):
        model = Dot(a=torch.ones(2))
        model.register_buffer("z", values.clone())
        return model

    values = torch.tensor([0.1 + 2j, -3j], dtype=torch.complex128)
    attach(build(values)).save_checkpoint(tmp_path, "t")
    (file,) = (file for file in tmp_path.glob("t/master-*") if "z" in load_file(file))
    assert torch.equal(load_file(file)["z"], torch.view_as_real(values))
    result = export(tmp_path, tmp_path / "out")
    assert result.returncode == 1 and "'z' is complex128, which safetensors lacks" in result.stderr
    assert export(tmp_path, tmp_path / "out", "--dtype", "float32").returncode == 0
    exported = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(exported["z"], values.to(torch.complex64), rtol=0, atol=0)

    stored = file.read_bytes()
    with_c128 = stored.replace(b'"F64","shape":[2,2]', b'"C128","shape":[2] ')  # As 0.1.0 wrote it.
    assert with_c128 != stored
    for data in (stored, with_c128):
        file.write_bytes(data)
        engine = attach(build(torch.zeros_like(values)))
        engine.load_checkpoint(tmp_path)
        assert torch.equal(engine.module.z, values)


def test_buffers_keep_their_dtype_and_an_overflow_is_refused(attach, tmp_path):
    model = Dot(a=torch.tensor([1e5, 1.0, 2.0]), empty=torch.ones(0))
    model.register_buffer("mask", torch.tensor([True]))
    model.register_buffer("count", torch.tensor(3))
    model.register_buffer("floor", torch.tensor([-1e9]))
    attach(model).save_checkpoint(tmp_path, "t")
    result = export(tmp_path, tmp_path / "out", "--dtype", "float16")
    assert result.returncode == 1 and "'a' has values beyond float16" in result.stderr
    assert names_in(tmp_path / "out") == []
    assert export(tmp_path / "t", tmp_path / "out", "--dtype", "bfloat16").returncode == 0
    expected = model.state_dict() | {"a": model.a.bfloat16(), "empty": model.empty.bfloat16()}
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), expected)


def test_an_export_has_the_names_of_the_model_before_torch_compile(attach, tmp_path):
    attach(torch.compile(Dot(a=torch.ones(2)), backend="eager")).save_checkpoint(tmp_path)
    assert export(tmp_path, tmp_path / "out").returncode == 0
    assert list(load_file(tmp_path / "out" / "model.safetensors")) == ["a"]


def test_a_failed_export_leaves_the_earlier_one(attach, disk, tmp_path):
    attach(Language()).save_checkpoint(tmp_path, "t")
    assert export(tmp_path, disk.path).returncode == 0
    before = (disk.path / "model.safetensors").read_bytes()
    disk.arm(disk_faults.ERROR, disk_faults.WRITES, after=2)
    failed = export(tmp_path, disk.path, "--max-shard-size", "1MB", env=disk.environ())
    flip_a_bit(next((tmp_path / "t").glob("master-*")))
    damaged = export(tmp_path, disk.path)
    assert "Input/output error" in failed.stderr and "fails its checksum" in damaged.stderr
    assert (failed.returncode, damaged.returncode) == (1, 1)
    assert names_in(disk.path) == ["model.safetensors"]
    assert (disk.path / "model.safetensors").read_bytes() == before


def test_save_16bit_model(attach, tmp_path):
    engine = attach(Language(), make_config(bf16={"enabled": True}))
    train(engine, [tokens(0)])
    assert engine.save_16bit_model(tmp_path / "out") is True
    state = torch.load(tmp_path / "out" / "pytorch_model.bin", weights_only=True)
    assert_same(state, engine.module.state_dict())
    assert state["head.weight"].dtype == torch.bfloat16
    engine.save_16bit_model(tmp_path / "out", "m.safetensors", exclude_frozen_parameters=True)
    del state["frozen.weight"], state["frozen.bias"]
    torch.testing.assert_close(load_file(tmp_path / "out" / "m.safetensors"), dict(state))
    assert names_in(tmp_path / "out") == ["m.safetensors", "pytorch_model.bin"]
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
    with pytest.raises(zerod.CheckpointError, match=r"cannot write .*m\.safetensors/"):
        engine.save_16bit_model(tmp_path / "out" / "m.safetensors")
