"""Every stage, transport and cluster size against PyTorch in one process."""

import pytest
import torch

import remote
from oracle import VOCABULARY, Language, Oracle, assert_same, make_config, tokens, train
from processes import together

STEPS = 4
ACCUMULATION = 2


def train_as_a_script_does(state):
    engine, results = state.engine, []
    for step in range(STEPS):
        for micro in range(ACCUMULATION):
            engine.backward(engine(tokens(step, state.rank, micro)))
            results.append(engine.step())
    return results


def all_batches(step, trainers):
    return [tokens(step, rank, micro) for rank in range(trainers) for micro in range(ACCUMULATION)]


def shards_and_transports(state):
    return [shard.transport.name for shard in state.engine._connection.trainer.admission.shards]


@pytest.mark.parametrize("count", [1, 2, 3], ids="{}trainers".format)
@pytest.mark.parametrize("daemons", [1, 2, 3], ids="{}daemons".format)
@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("stage", [0, 1, 2], ids="stage{}".format)
def test_fp32(launch, clusters, record_property, stage, transport, daemons, count):
    trainers = launch(count)
    config = make_config(stage, ACCUMULATION)
    together(trainers, remote.start, config, address=clusters[daemons], transport=transport)
    assert trainers[0].call(shards_and_transports) == [transport] * daemons
    results = together(trainers, train_as_a_script_does)

    oracle = Oracle(Language())
    norms = [oracle.step(all_batches(step, count)) for step in range(STEPS)]
    masters = trainers[-1].call(remote.masters)
    record_property("error", oracle.error(masters))
    assert oracle.error(masters) < 1e-4
    for weights in together(trainers, remote.local_weights):
        assert_same(weights, masters)
    assert all(result == results[0] for result in results)
    assert results[0][::ACCUMULATION] == [None] * STEPS
    decided = results[0][ACCUMULATION - 1 :: ACCUMULATION]
    assert [result.grad_norm for result in decided] == pytest.approx(norms, rel=1e-4)
    assert [(result.outcome, result.step, result.trainers) for result in decided] == [
        ("applied", step + 1, count) for step in range(STEPS)
    ]


@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("stage", [1, 2], ids="stage{}".format)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision(launch, clusters, record_property, dtype, stage, transport):
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}
    precision = fp16 if dtype == torch.float16 else {"bf16": {"enabled": True}}
    trainers = launch(2)
    config = make_config(stage, ACCUMULATION, **precision)
    together(trainers, remote.start, config, address=clusters[2], transport=transport)
    together(trainers, train_as_a_script_does)

    oracle = Oracle(Language(), dtype=dtype)
    oracle.master.frozen.to(dtype).float()  # A frozen tensor is kept in the model's dtype alone.
    oracle.start.update(oracle.master.frozen.state_dict(prefix="frozen."))
    for step in range(STEPS):
        oracle.step(all_batches(step, 2), scale=2**8 / ACCUMULATION if precision is fp16 else 1)
    masters = trainers[0].call(remote.masters)
    record_property("error", oracle.error(masters))
    # A master that differs in its last bit can round to another 16-bit weight, and the runs then
    # part by the dtype's own rounding. test_precision.py has the exact comparison.
    assert oracle.error(masters) < 2 * torch.finfo(dtype).eps
    for weights in together(trainers, remote.local_weights):
        assert weights["head.weight"].dtype == dtype
        assert_same(weights, {key: masters[key].to(weights[key].dtype) for key in masters})


def test_one_trainer_gets_the_same_bits_from_any_cluster(launch, clusters):
    states = []
    for daemons, transport in [(1, "shm"), (2, "grpc"), (3, "shm")]:
        (trainer,) = launch(1)
        config = make_config(accumulation=ACCUMULATION)
        trainer.call(remote.start, config, address=clusters[daemons], transport=transport)
        trainer.call(train_as_a_script_does)
        states.append(trainer.call(remote.masters))
    assert_same(states[0], states[1])
    assert_same(states[0], states[2])


class Gpt2(torch.nn.Module):
    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 2}
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        self.gpt2 = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, use_cache=False))

    def forward(self, batch):
        return self.gpt2(input_ids=batch[None], labels=batch[None]).loss


def test_gpt2_from_transformers_with_its_own_checkpointing(attach):
    # The keys' bias has a gradient of rounding noise alone, which a tiny eps would blow up.
    settings = {"lr": 1e-2, "eps": 1e-5, "weight_decay": 0.1}
    model = Gpt2()
    oracle = Oracle(model, lambda copy: torch.optim.AdamW(copy.parameters(), **settings))
    model.gpt2.gradient_checkpointing_enable({"use_reentrant": True})
    engine = attach(model, make_config(optimizer=("AdamW", settings)))
    for step in range(STEPS):
        train(engine, all_batches(step, 1))
        oracle.step(all_batches(step, 1))
    assert oracle.error(engine.full_state_dict()) < 1e-4
