"""Weights that daemons compute during backward, against a job whose daemons do not."""

import random
import time

import pytest
import torch
from torch import nn

import zerod
from heavy import MIB, Heavy
from metrics import METRICS, Scrape, metrics_address
from oracle import Dot, assert_same, make_config, train
from zerod._engine import forecaster
from zerod.utils import safe_get_full_grad, safe_set_full_grad

SIZES = {"first": 600_001, "few": 5, "frozen": 70, "second": 300_000}
ORDINARY_STEPS = 5  # Speculation needs four to begin.


class Waiting(Dot):
    """Its backward pass ends with a wait, as a host's does for a GPU."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(**{name: torch.randn(size) for name, size in SIZES.items()})
        self.frozen.requires_grad_(False)
        self.last = nn.Parameter(torch.ones(1))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, inputs):
        self.calls += 1
        late = self.last * 1
        late.register_hook(lambda _: time.sleep(0.03))
        return late.sum() + super().forward(inputs)


def gradients(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(size, generator=generator).bfloat16() for name, size in SIZES.items()}


@pytest.fixture(autouse=True)
def _one_idle_cpu(monkeypatch):
    monkeypatch.setattr(forecaster, "_host_idle_s", time.perf_counter)


@pytest.fixture
def start(attach, monkeypatch):
    """The trainer takes its host to have so many CPUs."""

    def make(daemon, cpus, stage=2, clip=1e4, **settings):
        monkeypatch.setattr(zerod._native, "usable_cpus", lambda: cpus)
        schedule = {"type": "ExponentialLR", "params": {"gamma": 0.99}}
        own = {"address": daemon.address, **settings}
        config = make_config(
            stage, clip=clip, bf16={"enabled": True}, scheduler=schedule, zerod=own
        )
        return attach(Waiting(), config)

    return make


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(*METRICS)


def speculated_bytes(daemon):
    return Scrape(metrics_address(daemon)).total("zerod_speculated_bytes_total")


def weights_of(engine):
    return {name: value.clone() for name, value in engine.module.state_dict().items()}


def ordinary(engine, seed, between=lambda: None):
    engine.set_gradient_accumulation_boundary(True)
    engine.backward(engine(gradients(seed)), weight=1.0)
    between()
    engine.step()


def with_late_rate(engine, seed):
    ordinary(engine, seed, lambda: engine.optimizer.param_groups[0].update(lr=0.02))


def with_second_push(engine, seed):
    """The step's total weight is the usual one, so only the count of pushes tells."""
    train(engine, [gradients(seed), gradients(seed + 1)], [0.5, 0.5])


def with_edited_gradient(engine, seed):
    first = engine.module.first
    ordinary(engine, seed, lambda: safe_set_full_grad(first, safe_get_full_grad(first).flip(0)))


def with_clamped_gradient(engine, seed):
    ordinary(engine, seed, lambda: nn.utils.clip_grad_value_(engine.parameters(), 0.1))


def with_read_gradient(engine, seed):
    ordinary(engine, seed, lambda: safe_get_full_grad(engine.module.second))


def with_edited_weight(engine, seed):
    ordinary(engine, seed, lambda: engine.module.second.data[:9].fill_(seed))


def with_cleared_state(engine, seed):
    ordinary(engine, seed, engine.optimizer.state.clear)


def clipped(engine, seed):
    train(engine, [{name: each * 64 for name, each in gradients(seed).items()}])


def not_finite(engine, seed):
    train(engine, [gradients(seed) | {"few": torch.full((5,), torch.inf).bfloat16()}])


def without_a_tensor(engine, seed):
    train(engine, [{name: each for name, each in gradients(seed).items() if name != "second"}])


def with_another_tensor(engine, seed):
    engine.module.few.requires_grad_(not engine.module.few.requires_grad)
    ordinary(engine, seed)


SURPRISES = [
    with_late_rate,
    with_second_push,
    with_edited_gradient,
    with_clamped_gradient,
    with_read_gradient,
    with_edited_weight,
    with_cleared_state,
    clipped,
    not_finite,
    without_a_tensor,
    with_another_tensor,
]


@pytest.mark.parametrize(
    ("stage", "settings"),
    [(2, {}), (3, {"state": "int8"}), (1, {"overlap_step": True, "transport": "grpc"})],
)
def test_no_surprise_changes_a_bit(start, daemon, clusters, stage, settings):
    ahead, plain = (start(daemon, cpus, stage, **settings) for cpus in (1024, 0))
    seeds = iter(range(10**6))

    def both(step):
        seed = next(seeds)
        for engine in (ahead, plain):
            step(engine, seed)
            if engine is ahead:
                fetched = weights_of(ahead)
        assert_same(fetched, weights_of(plain))

    for surprise in random.Random(stage).sample(SURPRISES, len(SURPRISES)):
        before = speculated_bytes(daemon)
        for _ in range(100):
            both(ordinary)
            if speculated_bytes(daemon) > before:
                break
        else:
            pytest.fail("the daemon never speculated")
        both(surprise)
        assert_same(ahead.full_state_dict(), plain.full_state_dict())


def test_a_save_and_a_reader_have_the_step_that_is_catching_up(start, daemon, tmp_path):
    engine = start(daemon, 1024, job="ahead")
    for seed in range(100):
        before = speculated_bytes(daemon)
        ordinary(engine, seed)
        with zerod.connect(daemon.address, "ahead").snapshot(masters=True) as snapshot:
            masters = snapshot.state_dict()
        assert torch.equal(masters["first"].bfloat16(), engine.module.first)
        if speculated_bytes(daemon) > before:
            break
    else:
        pytest.fail("the daemon never speculated")
    ordinary(engine, seed + 1)
    engine.save_checkpoint(tmp_path)
    other = start(daemon, 0)
    other.load_checkpoint(tmp_path)
    assert_same(weights_of(other), weights_of(engine))


@pytest.mark.parametrize(("cpus", "clip"), [(0, 1e4), (1024, 1.0)], ids=["busy", "clipped"])
def test_it_stays_off_where_it_would_not_pay(start, daemon, cpus, clip):
    engine = start(daemon, cpus, clip=clip)
    for seed in range(2 * ORDINARY_STEPS):
        ordinary(engine, seed)
    assert speculated_bytes(daemon) == 0


def test_it_stays_off_on_a_host_that_others_keep_busy(start, daemon, monkeypatch):
    monkeypatch.setattr(forecaster, "_host_idle_s", lambda: 5.0)
    engine = start(daemon, 1024)
    for seed in range(2 * ORDINARY_STEPS):
        ordinary(engine, seed)
    assert speculated_bytes(daemon) == 0


def test_a_plain_loop_whose_buffer_changes_gets_it_too(start, daemon):
    engines = start(daemon, 1024), start(daemon, 0)
    for seed in range(100):
        for engine in engines:
            engine(gradients(seed)).backward()
            nn.utils.clip_grad_norm_(engine.parameters(), 1e4)
            engine.optimizer.step()
            engine.optimizer.zero_grad()
        assert_same(*map(weights_of, engines))
        if speculated_bytes(daemon) > 0:
            return
    pytest.fail("the daemon never speculated")


def test_its_memory_gives_way_to_a_snapshot(attach, start_daemon, monkeypatch):
    """The budget has room for one more copy of the weights, but not for two."""
    monkeypatch.setattr(zerod._native, "usable_cpus", lambda: 1024)
    daemon = start_daemon(*METRICS, "--memory", "330MiB")
    own = {"address": daemon.address, "job": "ahead"}
    engine = attach(Heavy(16), make_config(clip=0, bf16={"enabled": True}, zerod=own))
    engine.module.weights[0].register_hook(lambda _: time.sleep(0.05))
    for _ in range(100):
        train(engine, [1.0])
        if speculated_bytes(daemon) > 0:
            break
    else:
        pytest.fail("the daemon never speculated")
    expected = weights_of(engine)
    with zerod.connect(daemon.address, "ahead").snapshot() as snapshot:
        for _ in range(3):
            train(engine, [1.0])
        assert_same(dict(snapshot.state_dict()), expected)


def test_its_memory_gives_way_to_another_job(attach, start_daemon, monkeypatch):
    """The second job fits the budget only without the 64 MB of the first one's next weights."""
    monkeypatch.setattr(zerod._native, "usable_cpus", lambda: 1024)
    daemon = start_daemon(*METRICS, "--memory", "720MiB")
    config = make_config(clip=0, bf16={"enabled": True}, zerod={"address": daemon.address})
    first = attach(Heavy(32), config)
    first.module.weights[0].register_hook(lambda _: time.sleep(0.05))
    for _ in range(100):
        train(first, [1.0])
        if (
            Scrape(metrics_address(daemon)).total("zerod_memory_used_bytes", tier="cpu")
            > (490 + 50) * MIB
        ):
            break
    else:
        pytest.fail("the daemon never speculated")
    train(attach(Heavy(10), config), [1.0])
    train(first, [1.0])
