"""What zerod.hf casts and clips, and what it leaves as it is."""

import accelerate
import pytest
import torch
from torch import nn

import zerod.hf
from hf_trainers import config_of, make_trainer
from llamas import make_model
from models import calm_adamw
from oracle import assert_same

pytestmark = pytest.mark.usefixtures("fresh_hf_state")


class Regression(nn.Module):
    _keep_in_fp32_modules_strict = ("head",)

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(3), nn.Linear(3, 1)
        self.seen = []

    def forward(self, x, targets, **others):
        self.seen.append((x.dtype, targets.dtype, others["reward"].dtype))
        predicted = self.head(self.norm(x).float())[:, 0]
        return nn.functional.mse_loss(predicted, targets), predicted


@pytest.mark.parametrize("stage, precision", [(2, "bf16"), (3, "bf16_full_eval")])
def test_only_the_models_inputs_are_cast(tmp_path, stage, precision):
    rows = [{"x": torch.arange(3.0), "targets": 1000.0 + i, "reward": 0.1} for i in range(8)]
    options = {precision: True, "label_names": ["targets"], "remove_unused_columns": False}
    trainer = make_trainer(tmp_path, config_of(stage), model := Regression(), **options)
    trainer.train_dataset = rows
    trainer.train()
    assert trainer.predict(rows).label_ids.tolist() == [row["targets"] for row in rows]
    assert set(model.seen) == {(torch.bfloat16, torch.float32, torch.float32)}
    assert model.head.weight.dtype == torch.float32


class TwoInputs(nn.Module):
    """Nothing tells Trainer that `y` is a target, and that `extra` is an input."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 1)
        self.targets = set()

    def forward(self, x, extra, y):
        self.targets.update(y.tolist())
        return {"loss": nn.functional.mse_loss(self.head(x + self.norm(extra))[:, 0].float(), y)}


@pytest.mark.parametrize("stage, precision", [(3, "bf16"), (2, "bf16_full_eval")])
def test_a_target_of_any_name_keeps_its_precision(tmp_path, stage, precision):
    rows = [{"x": torch.ones(3), "extra": torch.arange(3.0) * i, "y": 1000.0 + i} for i in range(8)]
    trainer = make_trainer(tmp_path, config_of(stage), model := TwoInputs(), **{precision: True})
    trainer.train_dataset = rows
    trainer.train()
    assert model.targets == {row["y"] for row in rows}


def test_every_prepared_model_is_cast_and_the_masters_start_unrounded():
    accelerator = zerod.hf.Accelerator(cpu=True, mixed_precision="bf16")
    before, model = accelerator.prepare(make_model(), make_model())
    assert model.dtype == torch.bfloat16
    model.lm_head.weight.data.fill_(2)
    accelerator.prepare(calm_adamw(model))
    after = accelerator.prepare(make_model())
    assert_same(before.state_dict(), model.state_dict() | {"lm_head.weight": after.lm_head.weight})
    assert before.dtype == after.dtype == torch.bfloat16

    expected = make_model().state_dict()
    expected["lm_head.weight"].fill_(2)
    assert_same(accelerator.engine.full_state_dict(), expected)


@pytest.mark.parametrize(
    "options, expected",
    [
        (lambda: {"config": {"gradient_clipping": "auto"}}, -1),
        (lambda: {"deepspeed_plugin": accelerate.DeepSpeedPlugin(zero_stage=2)}, -1),
        (lambda: {"config": {"gradient_clipping": 3}}, -3),
        (dict, -1000),
    ],
    ids=["auto", "plugin", "given", "absent"],
)
def test_the_limit_of_an_accelerator(options, expected):
    accelerator, model = zerod.hf.Accelerator(cpu=True, **options()), nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    accelerator.backward(model(torch.tensor([1000.0])).sum())
    optimizer.step()
    assert model.weight.item() == pytest.approx(expected)
