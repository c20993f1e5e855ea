"""Weights for other programs: `zeroctl export` and `save_16bit_model`."""

import pytest
import torch
from safetensors.torch import load_file

import disk_faults
import zerod
from checkpoint_files import flip_a_bit, names_in
from oracle import Dot, Language, assert_same, make_config, tokens, train
from processes import BIN, run


def export(*arguments, **options):
    return run(BIN / "zeroctl", "export", *arguments, **options)


def test_from_pretrained_loads_an_export(attach, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=500, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    engine = attach(GPT2LMHeadModel(config))
    batch = torch.arange(16)[None]
    engine.backward(engine(input_ids=batch, labels=batch).loss)
    engine.step()
    engine.save_checkpoint(tmp_path / "run")
    out = tmp_path / "out"
    config.save_pretrained(out)
    for dtype, flags, files in [
        (torch.float32, [], 1),
        (torch.bfloat16, ["--dtype", "bfloat16", "--max-shard-size", "40KB"], 4),
        (torch.float16, ["--dtype", "float16"], 1),
    ]:
        result = export(tmp_path / "run", out, *flags)
        assert result.returncode == 0, result.stderr
        assert len(list(out.glob("*.safetensors"))) == files
        assert len(names_in(out)) == 1 + files + (files > 1)
        model, report = GPT2LMHeadModel.from_pretrained(out, dtype=dtype, output_loading_info=True)
        assert not any(report.values())
        expected = {key: value.to(dtype) for key, value in engine.full_state_dict().items()}
        assert_same(model.state_dict(), expected)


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
