"""`zerod.state`: how much memory each precision takes, and that it is the same everywhere."""

import pytest
import torch

import zerod
from heavy import NVME, Heavy, resident_bytes
from oracle import Dot, Language, Oracle, assert_same, make_config, run_steps, tokens, train
from plain_rules import RULES
from zerod.utils import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
)

STATES = ["fp32", "bf16", "int8"]
SIZES = {"large": 600_001, "small": 100}


def config_of(state, dtype="bf16", address=None, **more):
    own = {"state": state} | ({"address": address} if address else {})
    own |= more.pop("zerod", {})
    return make_config(zerod=own, **({dtype: {"enabled": True}} if dtype else {}), **more)


def dot():
    torch.manual_seed(0)
    return Dot(**{name: torch.randn(size) / 16 for name, size in SIZES.items()})


def gradients(step):
    """Their sizes differ by three orders of magnitude within a row, as real ones do."""
    generator = torch.Generator().manual_seed(step)
    return {
        name: (torch.randn(size, generator=generator) * 0.5 ** (torch.arange(size) % 11)).bfloat16()
        for name, size in SIZES.items()
    }


def steps(engine, numbers):
    for number in numbers:
        train(engine, [gradients(number)])


def state_of(engine, slots=("exp_avg", "exp_avg_sq")):
    found = {}
    for name, parameter in engine.module.named_parameters():
        found[name] = safe_get_full_fp32_param(parameter)
        found |= {(name, slot): safe_get_full_optimizer_state(parameter, slot) for slot in slots}
    return found


@pytest.mark.parametrize(
    ("state", "pushes", "size_bytes"),
    [("fp32", 1, 14), ("fp32", 2, 16), ("bf16", 1, 10), ("int8", 1, 7), ("int8", 2, 9)],
)
def test_a_parameter_takes_so_many_bytes(attach, start_daemon, state, pushes, size_bytes):
    daemon, millions = start_daemon(), 48
    before = resident_bytes(daemon.process.pid)
    engine = attach(Heavy(millions), config_of(state, address=daemon.address))
    for _ in range(2):
        train(engine, [1.0] * pushes)
    grown_bytes = resident_bytes(daemon.process.pid) - before
    assert 0 < grown_bytes / (millions * 10**6) - size_bytes < 0.6


def test_by_default_masters_keep_every_bit_and_weights_are_pytorchs(attach, tmp_path):
    """A model that was trained in fp16 is full of ties between two bf16 weights."""
    model = dot().half().float()
    model.small.data = torch.randint(1 << 30, (100,), dtype=torch.int32).view(torch.float32)
    values = {name: value.clone() for name, value in model.state_dict().items()}
    engine = attach(model, make_config(bf16={"enabled": True}))
    assert_same(engine.full_state_dict(), values)
    engine.save_checkpoint(tmp_path)
    other = attach(dot(), make_config(bf16={"enabled": True}))
    other.load_checkpoint(tmp_path)
    assert_same(other.full_state_dict(), values)
    assert_same(other.module.state_dict(), {k: v.bfloat16() for k, v in values.items()})


def test_a_kept_gradient_is_the_sum_that_floats_would_be(attach):
    """Reading a gradient makes the daemons keep floats from then on."""
    kept, widened = (attach(dot(), config_of("fp32")) for _ in range(2))
    for number in range(3):
        for engine in (kept, widened):
            engine.set_gradient_accumulation_boundary(True)
            engine.backward(engine(gradients(number)), weight=0.3)
        read = safe_get_full_grad(widened.module.large)
        torch.testing.assert_close(read, gradients(number)["large"].float(), rtol=1e-6, atol=0)
        assert kept.step().grad_norm == widened.step().grad_norm
    for engine in (kept, widened):
        train(engine, [gradients(3), gradients(4)])
    assert_same(state_of(kept), state_of(widened))


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adagrad", "RMSprop"])
@pytest.mark.parametrize(("state", "tolerance"), [("bf16", 0.005), ("int8", 0.08)])
def test_every_tier_and_cluster_size_has_the_same_bits_near_pytorchs(
    attach, clusters, start_daemon, tmp_path, name, state, tolerance
):
    arguments, kind = RULES[name]
    disk = start_daemon("--memory", "56MiB", "--nvme-dir", tmp_path)
    places = [{"address": clusters[size]} for size in (1, 3)]
    places.append({"address": clusters[3], "zerod": {"replicas": 2}})
    places.append({"address": disk.address, "zero_optimization": NVME})
    results = []
    for place in places:
        engine = attach(dot(), config_of(state, optimizer=(name, arguments), **place))
        steps(engine, range(5))
        results.append(engine.full_state_dict())
        assert_same(results[0], results[-1])
        assert_same(engine.module.state_dict(), {k: v.bfloat16() for k, v in results[0].items()})
    oracle = Oracle(dot(), lambda own: kind(own.parameters(), **arguments), dtype=torch.bfloat16)
    for number in range(5):
        oracle.step([gradients(number)])
    assert oracle.error(results[0]) < tolerance


@pytest.mark.parametrize("dtype", [None, "fp16"])
def test_other_models_keep_their_masters_and_round_their_slots(attach, dtype):
    exact, lean = (attach(Language(), config_of(state, dtype)) for state in ("fp32", "int8"))
    assert torch.equal(lean.full_state_dict()["embedding.weight"], Language().embedding.weight)
    for engine in (exact, lean):
        while engine.global_steps == engine.skipped_steps:
            train(engine, [tokens(0)])
    assert_same(lean.full_state_dict(), exact.full_state_dict())
    ours, theirs = (
        safe_get_full_optimizer_state(each.module.block[0].weight, "exp_avg")
        for each in (lean, exact)
    )
    assert 0.01 < (ours - theirs).norm() / theirs.norm() < 0.06


@pytest.mark.parametrize("state", STATES)
def test_a_checkpoint_resumes_exactly_in_its_own_state_and_loads_into_any(
    attach, clusters, tmp_path, state
):
    first = attach(dot(), config_of(state))
    steps(first, range(3))
    first.save_checkpoint(tmp_path)
    saved = state_of(first)
    for other in STATES:
        second = attach(dot(), config_of(other, address=clusters[3]))
        # What it had before, and its size, must leave no trace.
        train(second, [{name: each * 4096 for name, each in gradients(9).items()}])
        second.load_checkpoint(tmp_path)
        assert_same(second.module.state_dict(), {name: saved[name].bfloat16() for name in SIZES})
        if STATES.index(other) <= STATES.index(state):
            assert_same(state_of(second), saved)
        for key, loaded in state_of(second).items():
            assert (loaded - saved[key]).norm() <= 0.04 * saved[key].norm()
        if other == state:
            resumed = second
    for engine in (first, resumed):
        steps(engine, range(3, 5))
    assert_same(state_of(resumed), state_of(first))


@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_a_daemon_that_restarts_has_the_same_state(attach, start_daemon, tmp_path, state):
    daemon = start_daemon("--state-dir", tmp_path)
    config = config_of(state, address=daemon.address, zerod={"job": "lean"})
    engine, undisturbed = attach(dot(), config), attach(dot(), config_of(state))
    steps(engine, range(2))
    engine.close()
    daemon.stop()
    start_daemon("--state-dir", tmp_path, listen=daemon.address)
    with pytest.raises(zerod.ZerodError, match=f"bf16 optimizer state where the job has {state}"):
        attach(dot(), config | {"zerod": config["zerod"] | {"state": "bf16"}})
    engine = attach(dot(), config)
    steps(engine, range(2, 4))
    steps(undisturbed, range(4))
    assert_same(state_of(engine), state_of(undisturbed))


@pytest.mark.parametrize("state", STATES)
def test_edits_and_changes_of_tensors_leave_the_rest_as_it_is(attach, state):
    engine = attach(dot(), config_of(state, optimizer=("AdamW", {"lr": 1e-2})))
    steps(engine, range(2))
    expected, large = state_of(engine), engine.module.large
    large.data[300:700:7] = expected["large"][300:700:7] = 0.75
    engine.module.small.requires_grad_(False)
    engine.load_state_dict({}, strict=False)
    assert torch.equal(safe_get_full_fp32_param(large), expected["large"])
    for slot in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(safe_get_full_optimizer_state(large, slot), expected["large", slot])
    safe_set_full_fp32_param(large, -expected["large"])
    safe_set_full_optimizer_state(large, -expected["large", "exp_avg"], "exp_avg")
    assert torch.equal(safe_get_full_fp32_param(large), -expected["large"])
    assert torch.equal(
        safe_get_full_optimizer_state(large, "exp_avg"), -expected["large", "exp_avg"]
    )


@pytest.mark.parametrize(
    ("optimizer", "exact"),
    [(("AdamW", {}), ["small"]), (("RMSprop", {"centered": True}), ["small", "large"])],
)
def test_small_tensors_and_centered_rmsprop_stay_exact(attach, optimizer, exact):
    results = []
    for state in ("fp32", "int8"):
        steps(engine := attach(dot(), config_of(state, optimizer=optimizer, clip=0)), range(3))
        results.append(engine.full_state_dict())
    assert {name for name in SIZES if torch.equal(*(each[name] for each in results))} == set(exact)


def test_deepspeeds_keys_select_bf16(attach):
    keys = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    engines = attach(Language(), make_config(bf16=keys)), attach(Language(), config_of("bf16"))
    for engine in engines:
        run_steps(engine, range(2))
    assert_same(*(engine.full_state_dict() for engine in engines))
    moment = safe_get_full_optimizer_state(engines[0].module.block[0].weight, "exp_avg")
    assert moment.any() and torch.equal(moment, moment.bfloat16().float())
