"""Tensors that a model lists for fp32 stay so when the rest is cast."""

import copy

import pytest
import torch
from torch import nn

from models import RELEASE_ALL, calm_adamw


class Gated(nn.Module):
    _keep_in_fp32_modules_strict = ("rout*.weight", "offset")
    _keep_in_fp32_modules = ("expert.bias",)

    def __init__(self):
        super().__init__()
        self.expert, self.router = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        self.register_buffer("offset", 10 + torch.rand(8) / 100)

    def forward(self, x):
        return self.expert(x) * (self.router(x.float()) + self.offset).softmax(-1)


def make_model():
    """The lists are of a module within it, and do not apply to the `router` beside that."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.router, model.gated = nn.Linear(8, 8), Gated()
    return model


def names_in_fp32(model):
    return {name for name, value in model.state_dict().items() if value.dtype == torch.float32}


@pytest.mark.parametrize("zero", [{"stage": 2}, RELEASE_ALL], ids=["stage2", "stage3"])
def test_a_router_trains_in_fp32_as_in_pytorch(attach, zero):
    plain = copy.deepcopy(model := make_model())
    plain.router.bfloat16()
    plain.gated.expert.bfloat16()
    config = {"zero_optimization": zero, "bf16": {"enabled": True}, "gradient_clipping": 0}
    engine = attach(model, config, optimizer=calm_adamw(model))
    assert names_in_fp32(model) == {"gated.router.weight", "gated.offset"}

    x, optimizer = torch.randn(4, 8).bfloat16(), calm_adamw(plain)
    output, expected = engine(x), plain(x)
    assert torch.equal(output, expected)
    engine.backward(output.square().sum())
    engine.step()
    expected.square().sum().backward()
    optimizer.step()
    torch.testing.assert_close(
        model.gated.router.weight.detach().clone(), plain.gated.router.weight, rtol=0, atol=1e-6
    )


def test_the_list_that_is_not_strict_applies_to_fp16(attach):
    attach(model := make_model(), {"fp16": {"enabled": True}})
    assert names_in_fp32(model) == {"gated.router.weight", "gated.offset", "gated.expert.bias"}
