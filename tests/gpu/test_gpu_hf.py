"""`zerod.hf` and tensor parallelism on a GPU, against the same model trained plainly."""

import importlib.util
import os

import pytest
import torch

import remote
import remote_gpu
from harness import DEVICE, IS_EMULATED, Oracle, config_for, on_cpu, route, usual_route

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="no transformers"),
]
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-4,
    "optim": "adamw_torch",
    "save_steps": 2,
    "report_to": "none",
    "disable_tqdm": True,
}


# transformers is slow to import, so only the trainers of these tests do.
def _train_thrice(_, address, out, stage):
    """With the stock Trainer, with zerod's, and with zerod's from the middle."""
    os.environ["ZEROD_ADDRESS"] = address
    if IS_EMULATED:
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
    import transformers

    import zerod.hf
    from llamas import distance, make_model, make_sample

    def run(package, name, resume=None, **more):
        samples = [make_sample(i) for i in range(16)]
        arguments = package.TrainingArguments(str(out / name), **ARGUMENTS, **more)
        arguments._n_gpu = min(arguments.n_gpu, 1)
        trainer = package.Trainer(make_model(), arguments, None, samples, samples[:3])
        trainer.train(resume_from_checkpoint=resume)
        assert trainer.model.device == DEVICE
        return trainer, on_cpu(trainer.model.state_dict()), trainer.evaluate()["eval_loss"]

    _, expected, expected_loss = run(transformers, "stock")
    config = {"zero_optimization": config_for("gpu", stage)["zero_optimization"]}
    for resume in (None, str(out / "ours" / "checkpoint-2")):
        trainer, weights, loss = run(zerod.hf, "ours", resume, deepspeed=config)
        assert route(trainer.engine) == usual_route("gpu")
        assert distance(weights, expected, make_model().state_dict()) < 1e-3
        assert loss == pytest.approx(expected_loss, rel=1e-4)
        trainer.engine.close()


@pytest.mark.parametrize("stage", [2, 3], ids="stage{}".format)
def test_the_trainer_matches_the_stock_one_and_resumes(launch, daemon, tmp_path, stage):
    (trainer,) = launch(1, alone=True)
    trainer.call(remote_gpu.take_the_gpu)
    trainer.call(_train_thrice, daemon.address, tmp_path, stage)


class _Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch).loss


def _train_split(state, address, environ, stage):
    from llamas import make_batch, make_model

    reference = Oracle(_Loss(make_model()))
    config = config_for(stage=stage, tensor_parallel={"autotp_size": 2})
    remote_gpu.start(state, config, make_model(), environ, address=address, transport="shm")
    assert state.model.model.layers[0].mlp.down_proj.weight.shape == (32, 24)
    for step in range(3):
        batch = {name: value.to(DEVICE) for name, value in make_batch(step).items()}
        state.engine.backward(state.engine(**batch).loss)
        assert state.engine.step().grad_norm == pytest.approx(reference.step([batch]), rel=1e-4)
    reference.check({f"model.{key}": value for key, value in remote.masters(state).items()})
    return route(state.engine)


@pytest.mark.parametrize("stage", [2, 3], ids="stage{}".format)
def test_two_ranks_split_a_llama(launch, daemon, nccl_environ, stage):
    trainers = launch(2)
    for rank, trainer in enumerate(trainers):
        trainer.submit(_train_split, daemon.address, nccl_environ(f"rank{rank}"), stage)
    assert [trainer.result() for trainer in trainers] == [usual_route("gpu")] * 2
