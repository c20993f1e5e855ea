"""torch.compile and activation checkpointing change names, which must make no difference."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import zerod
from oracle import assert_same, make_config
from processes import BIN, run


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def build(wrapped, seed=0):
    """Returns the model, and the same modules without wrappers."""
    torch.manual_seed(seed)
    plain = nn.Sequential(Counting(4, 4), nn.Linear(4, 4))
    if not wrapped:
        return plain, plain
    inner = nn.Sequential(checkpoint_wrapper(plain[0]), torch.compile(plain[1], backend="eager"))
    return torch.compile(inner, backend="eager"), plain


def step(engine, plain):
    engine.backward(plain(torch.ones(4)).square().sum())
    engine.step()


@pytest.mark.parametrize("saves_wrapped", [True, False])
def test_a_checkpoint_resumes_with_or_without_wrappers(attach, tmp_path, saves_wrapped):
    (model, plain), (other, other_plain) = build(saves_wrapped), build(not saves_wrapped, seed=1)
    first, second = attach(model), attach(other)
    step(first, plain)
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    assert other_plain[0].calls == 1
    step(first, plain)
    step(second, other_plain)
    assert_same(dict(other_plain.named_parameters()), dict(plain.named_parameters()))


def test_an_export_and_a_snapshot_load_into_a_model_without_wrappers(attach, clusters, tmp_path):
    model, plain = build(wrapped=True)
    engine = attach(model, make_config(zerod={"job": "wrapped"}))
    step(engine, plain)
    expected = {name: value.detach() for name, value in plain.named_parameters()}
    engine.save_checkpoint(tmp_path)
    assert run(BIN / "zeroctl", "export", tmp_path, tmp_path / "out").returncode == 0
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), expected)
    other, _ = build(wrapped=False, seed=1)
    with zerod.connect(clusters[2], "wrapped").snapshot() as view:
        view.load_into(other)
        assert list(view.state_dict()) == [key for key in model.state_dict() if "extra" not in key]
    torch.testing.assert_close(dict(other.named_parameters()), expected)
    engine.close()
    assert run(BIN / "zeroctl", "--address", clusters[2], "delete", "wrapped").returncode == 0
