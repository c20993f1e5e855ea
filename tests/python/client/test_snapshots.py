"""Readers get the weights of exactly one step."""

import threading

import pytest
import torch
from torch import nn

import zerod
from oracle import Dot, Language, assert_same, make_config, tokens, train
from processes import eventually

SIZE = 1 << 20


def counter(attach, address, tensors=3, **settings):
    """After step n, every weight is n."""
    optimizer = ("SGD", {"lr": 1, "maximize": True})
    config = make_config(optimizer=optimizer, clip=0, zerod={"address": address, "job": "j"})
    config["zerod"] |= settings
    return attach(Dot(**{f"t{i}": torch.zeros(SIZE) for i in range(tensors)}), config)


def count(engine):
    batch = {name: torch.ones(1) for name, _ in engine.module.named_parameters()}
    assert train(engine, [batch]).outcome == "applied"


def is_of_its_step(view):
    return all((value == view.step).all() for value in view.state_dict().values())


@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("memory", ["1GiB", "49MiB"], ids=["copies", "no room"])
def test_every_snapshot_is_of_one_step_while_training_runs(attach, start_daemon, transport, memory):
    first = start_daemon("--memory", memory)
    start_daemon("--memory", memory, "--join", first.address)
    engine, stop = counter(attach, first.address, tensors=4), threading.Event()

    def keep_training():
        while not stop.is_set():
            count(engine)

    reader, seen = zerod.connect(first.address, "j", transport=transport), set()
    thread = threading.Thread(target=keep_training)
    thread.start()
    try:
        while len(seen) < 8 and thread.is_alive():
            with reader.snapshot() as view:
                assert is_of_its_step(view)
                seen.add(view.step)
    finally:
        stop.set()
        thread.join()
    assert len(seen) == 8 and len(first.job()["trainers"]) == 1


def test_a_snapshot_outlasts_steps_and_writes_and_then_frees_its_memory(attach, start_daemon):
    daemon = start_daemon()
    engine = counter(attach, daemon.address)
    count(engine)
    used_bytes = daemon.status()["daemons"][0]["memory_used_bytes"]
    with zerod.connect(daemon.address, "j").snapshot() as view:
        engine.load_state_dict({"t0": torch.full([SIZE], 9.0)}, strict=False)
        count(engine)
        assert view.step == 1 and is_of_its_step(view) and is_of_its_step(view)
        assert daemon.job()["snapshots"] == 1
    eventually(lambda: daemon.status()["daemons"][0]["memory_used_bytes"] == used_bytes)
    with pytest.raises(zerod.ZerodError, match="closed"):
        view.state_dict()


def test_a_reader_that_holds_a_step_up_loses_its_snapshot(attach, start_daemon):
    daemon = start_daemon("--memory", "97MiB", "--lease", "2s")
    engine = counter(attach, daemon.address, tensors=8)
    count(engine)
    with zerod.connect(daemon.address, "j").snapshot() as view:
        count(engine)
        with pytest.raises(zerod.ZerodError, match=r"given up.*--memory had no room"):
            view.state_dict()
    assert (engine.t3 == 2).all()


def test_the_least_budget_has_room_for_a_save_beside_a_reader(attach, start_daemon, tmp_path):
    daemon = start_daemon("--memory", "41MiB", "--checkpoint-root", tmp_path)
    engine = counter(attach, daemon.address, tensors=1, transport="grpc")
    with zerod.connect(daemon.address, "j", transport="grpc").snapshot() as view:
        assert is_of_its_step(view) and engine.save_checkpoint(tmp_path)


def test_load_into_suits_any_model_of_the_same_names(attach, start_daemon):
    daemon = start_daemon()
    config = make_config(bf16={"enabled": True}, zerod={"address": daemon.address, "job": "j"})
    engine = attach(Language(), config)
    train(engine, [tokens(0)])
    masters, weights = engine.full_state_dict(), engine.module.state_dict()
    engine.close()
    reader, model = zerod.connect(daemon.address, "j"), Language(seed=1)
    model.head.weight = nn.Parameter(torch.zeros_like(model.head.weight).T.contiguous().T)
    with reader.snapshot() as view:
        view.load_into(model)
    assert_same(model.state_dict(), {key: value.float() for key, value in weights.items()})
    with reader.snapshot(masters=True) as view:
        view.load_into(model)
        assert_same(model.state_dict(), {key: value.float() for key, value in masters.items()})
        model = Language(seed=1)
        del model.unused
        with pytest.raises(zerod.ConfigError, match=r"the model lacks unused\.weight"):
            view.load_into(model)
        assert not torch.equal(model.norm.bias, masters["norm.bias"])
        view.load_into(model, strict=False)
        assert torch.equal(model.norm.bias, masters["norm.bias"])
        model.norm = nn.LayerNorm(3)
        with pytest.raises(zerod.ConfigError, match=r"is \[128\] in the job, but \[3\]"):
            view.load_into(model, strict=False)


def test_a_job_that_is_absent_or_ends_is_named(attach, start_daemon):
    daemon = start_daemon()
    reader = zerod.connect(daemon.address, "j")
    with pytest.raises(zerod.ZerodError, match="there is no job 'j'"):
        reader.snapshot()
    counter(attach, daemon.address)
    with reader.snapshot() as view:
        daemon.zeroctl("delete", "j", "--force")
        with pytest.raises(zerod.ZerodError, match="job 'j' was deleted"):
            view.state_dict()
