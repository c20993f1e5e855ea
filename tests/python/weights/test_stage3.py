"""Stage 3 in one trainer: what it computes, what it holds, and what a released weight reads as."""

import copy
import io
import random

import pytest
import safetensors.torch
import torch
from torch import nn

import zerod
from models import Causal, Outsiders, Routed, calm_adamw, released, stage3
from oracle import Language, Oracle, assert_same, make_config, tokens, train
from traffic import fetched_bytes

EXPERT = 64 * 64 + 64
ALL_EXPERTS = list(range(6))


def assert_trains_like_pytorch(attach, model, config, steps=3):
    oracle = Oracle(model, calm_adamw)
    engine = attach(model, config)
    assert len(released(engine).backings) > 1
    for step in range(steps):
        batches = [tokens(step, micro) for micro in range(1 + step % 2)]
        assert train(engine, batches).grad_norm == pytest.approx(oracle.step(batches), rel=1e-4)
    assert oracle.error(engine.full_state_dict()) < 1e-4
    return engine, oracle


@pytest.mark.parametrize("recompute", [None, "reentrant", "not reentrant"])
@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"max_live_parameters": 0},
        {"max_reuse_distance": 10**9, "param_persistence_threshold": 64},
    ],
    ids=["released", "none live", "kept"],
)
def test_weights_used_outside_their_modules(attach, caplog, recompute, limits):
    assert_trains_like_pytorch(attach, Outsiders(recompute), stage3(**limits))
    assert "stay in memory" not in caplog.text


@pytest.mark.parametrize("reuse", [0, 10**9])
def test_frozen_weights_stay_over_a_step_if_the_limits_let_them(attach, tmp_path, reuse):
    config = stage3(max_reuse_distance=reuse)
    engine, oracle = attach(Language(), config), Oracle(Language(), calm_adamw)
    frozen_bytes = 4 * engine.module.frozen.weight.numel()
    all_bytes = 4 * sum(
        p.numel() for name, p in engine.module.named_parameters() if "unused" not in name
    )

    def step(number):
        before = fetched_bytes(engine)
        train(engine, [tokens(number)])
        oracle.step([tokens(number)])
        return fetched_bytes(engine) - before

    fetched = [step(number) for number in range(4)]
    assert (fetched[-1] <= all_bytes - frozen_bytes) == bool(reuse)
    engine.save_checkpoint(tmp_path)
    saved_loss = float(engine(tokens(9)).detach())
    for model in (engine.module, oracle.master):
        with zerod.zero.GatheredParameters(model.frozen.weight, modifier_rank=0):
            model.frozen.weight.data.mul_(-2)
    for number in range(4, 7):
        step(number)
    assert oracle.error(engine.full_state_dict()) < 1e-4
    engine.load_checkpoint(tmp_path)
    assert float(engine(tokens(9)).detach()) == saved_loss


def test_lora_from_peft(attach):
    import peft

    model = Causal("llama")
    model.lm = peft.get_peft_model(model.lm, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    model.lm.gradient_checkpointing_enable({"use_reentrant": False})
    engine, oracle = assert_trains_like_pytorch(attach, model, stage3())

    for each in (model, oracle.master):
        with zerod.zero.GatheredParameters(each.parameters(), modifier_rank=0):
            each.lm.merge_adapter()
    assert oracle.error(engine.full_state_dict()) < 1e-4
    assert float(engine(tokens(9)).detach()) == pytest.approx(
        float(oracle.master(tokens(9)).detach())
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_and_generation_between_steps(attach, mode):
    engine, oracle = assert_trains_like_pytorch(attach, Causal("gpt2"), stage3(), steps=1)
    prompt = tokens(5)[None]
    with mode():
        assert float(engine(tokens(5))) == pytest.approx(float(oracle.master(tokens(5))))
        written = [m.lm.generate(prompt, max_new_tokens=6) for m in (engine, oracle.master)]
    assert torch.equal(*written)
    train(engine, [tokens(6)])
    oracle.step([tokens(6)])
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_bf16_gives_the_bits_of_stage_2(attach):
    states = []
    for zero in ({"stage": 2}, stage3()["zero_optimization"]):
        engine = attach(Language(), make_config(bf16={"enabled": True}, zero_optimization=zero))
        for step in range(3):
            train(engine, [tokens(step, 0), tokens(step, 1)])
        states += [engine.full_state_dict(), engine.module.state_dict()]
    assert_same(states[0], states[2])
    assert_same(states[1], states[3])


def watch(engine):
    """Fills a list with the ids of the live units, as each expert ends its forward."""
    seen, cache = [], released(engine).cache
    for expert in engine.experts:
        expert.register_forward_hook(
            lambda *_: seen.append([u.id for u in cache.units if u.values])
        )
    return seen


@pytest.mark.parametrize("ahead", [0, 1, 2])
def test_the_next_modules_are_prefetched_and_the_last_released(attach, ahead):
    engine = attach(Routed(), stage3(prefetch_bucket_size=ahead * EXPERT))
    route = [4, 0, 5, 2, 1, 3]
    for _ in range(2):
        train(engine, [route])
    seen = watch(engine)
    train(engine, [route])
    assert seen[:4] == [sorted(route[i : i + 1 + ahead]) for i in range(4)]
    assert released(engine).cache.live_elements == 0


@pytest.mark.parametrize("limit", [1, 3, 5])
def test_the_limit_on_live_parameters_holds_and_is_used(attach, limit):
    config = stage3(max_live_parameters=limit * EXPERT, max_reuse_distance=10**9)
    engine = attach(Routed(), config)
    seen = watch(engine)
    for _ in range(3):
        before = fetched_bytes(engine)
        train(engine, [ALL_EXPERTS])
    assert max(map(len, seen)) == limit
    # Backward needs all but the first expert's, and the last ones are still there.
    assert fetched_bytes(engine) - before == (6 + 5 - limit) * EXPERT * 4


def test_released_memory_is_freed_though_the_graph_lives(attach):
    engine = attach(Routed(), stage3())
    storages, cache = [], released(engine).cache
    engine.experts[2].register_forward_hook(
        lambda *_: storages.extend(
            torch.multiprocessing.reductions.StorageWeakRef(values.untyped_storage())
            for values in cache.units[2].values.values()
        )
    )
    loss = engine(ALL_EXPERTS)
    assert [storage.expired() for storage in storages] == [True, True]
    engine.backward(loss)


def test_small_parameters_persist_within_their_own_limit(attach):
    config = stage3(param_persistence_threshold=64, model_persistence_threshold=128)
    engine = attach(Routed(), config)
    kept = [name for name, value in engine.module.named_parameters() if type(value) is nn.Parameter]
    assert kept == ["experts.0.bias", "experts.1.bias"]


def test_a_changed_order_costs_only_time(attach, monkeypatch):
    monkeypatch.setattr("zerod._weights.order._REMEMBERED", 16)
    model, choose = Routed(), random.Random(0)
    oracle = Oracle(model, calm_adamw)
    engine = attach(model, stage3(max_live_parameters=3 * EXPERT, max_reuse_distance=4 * EXPERT))
    seen = watch(engine)
    for _ in range(20):
        routes = [choose.choices(ALL_EXPERTS, k=choose.randint(1, 8)) for _ in range(2)]
        train(engine, routes)
        oracle.step(routes)
    assert oracle.error(engine.full_state_dict()) < 1e-4
    assert max(map(len, seen)) <= 3


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w + 0,
        lambda w: w.data.cpu().clone(),
        lambda w: w.detach()[3:, ::2].t().contiguous(),
        lambda w: torch.cat([w, w.flatten().view(64, 64)]),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(w.detach().numpy()),
        lambda w: w[1, 2].double(),
        lambda w: torch.ones_like(w) * w.norm().item(),
        lambda w: torch._foreach_mul([w], 2)[0],
        lambda w: torch.tensor(float(f"{w.data[0, 0]:.3f}")),
        copy.deepcopy,
        saved_and_loaded,
    ],
)
def test_a_released_weight_reads_as_its_present_values(attach, read):
    engine = attach(Routed(), stage3())
    weight = engine.experts[0].weight
    view_from_before = weight.detach().t()
    for _ in range(2):
        train(engine, [[0, 1]])
        expected = engine.full_state_dict()["experts.0.weight"]
        assert torch.equal(read(weight), read(expected))
        assert torch.equal(view_from_before, expected.t())
        assert repr(weight) == repr(nn.Parameter(expected))


@pytest.mark.parametrize("misuse", [lambda w: w.data_ptr(), lambda w: w.untyped_storage()])
def test_asking_for_its_address_outside_a_call_says_what_to_do(attach, misuse):
    weight = attach(Routed(), stage3()).experts[0].weight
    with pytest.raises(zerod.ZerodError, match=r"experts\.0\.weight.*GatheredParameters"):
        misuse(weight)
    with zerod.zero.GatheredParameters(weight):
        misuse(weight)


def test_a_graph_from_before_a_step_is_refused(attach):
    engine = attach(Routed(), stage3())
    stale = engine([0, 1])
    train(engine, [[0, 1]])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(stale)


def test_copies_of_state_dicts_hold_plain_tensors(attach, tmp_path):
    engine = attach(Language(), stage3())
    train(engine, [tokens(0)])
    state = copy.deepcopy(engine.module.state_dict())
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert state["head.weight"] is state["embedding.weight"]
    assert_same(state, engine.full_state_dict())
    assert torch.equal(engine.block[0].state_dict()["weight"], state["block.0.weight"])
    assert engine.save_16bit_model(tmp_path, "model.safetensors")
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_same({key: saved[key] for key in state}, state)
    twin = copy.deepcopy(engine.module)
    train(engine, [tokens(1)])
    assert_same(twin.state_dict(), state)
    assert twin(tokens(0)).isfinite()


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: w.data.mul_(2),
        lambda w: w.detach()[3].zero_(),
        lambda w: nn.init.eye_(w),
        lambda w: w.data.view(torch.int32).bitwise_and_(-1 << 20),
        lambda w: setattr(w, "data", torch.ones(64, 64)),
        lambda w: torch._foreach_add_([w.data], 1),
        lambda w: torch.add(w.data, w.data.t().clone(), out=w.data),
    ],
)
def test_edits_of_a_released_weight_reach_the_job(attach, edit):
    model = Routed()
    oracle, engine = Oracle(model, calm_adamw), attach(model, stage3())
    for step in range(3):
        for each in (model, oracle.master) if step == 1 else ():
            edit(each.experts[1].weight)
        train(engine, [ALL_EXPERTS])
        oracle.step([ALL_EXPERTS])
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_moving_a_model_to_where_it_is_changes_nothing(attach):
    oracle, engine = Oracle(Routed(), calm_adamw), attach(Routed(), stage3())
    engine.module.to("cpu", torch.float32)
    train(engine, [ALL_EXPERTS])
    oracle.step([ALL_EXPERTS])
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_load_state_dict_streams_and_is_whole_or_absent(attach):
    engine = attach(Language(), stage3() | {"bf16": {"enabled": True}})
    before, wanted = engine.full_state_dict(), Language(seed=1).state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        engine.load_state_dict(wanted | {"norm.bias": torch.zeros(1)})
    assert_same(engine.full_state_dict(), before)
    held = []
    engine.module.register_load_state_dict_post_hook(
        lambda *_: held.extend(home.edited for home in released(engine).backings.values())
    )
    engine.load_state_dict(wanted)
    assert held and all(values is None for values in held)
    after = engine.full_state_dict()
    assert torch.equal(after["block.0.weight"], wanted["block.0.weight"])
    assert torch.equal(after["frozen.weight"], wanted["frozen.weight"].bfloat16())


def test_checkpoints_cross_between_stages(attach, tmp_path):
    oracle = Oracle(Language(), calm_adamw)
    for step, stage in enumerate([3, 2, 3]):
        config = stage3(stage=stage)
        engine = attach(Language(seed=step), config)
        engine.load_checkpoint(tmp_path)
        train(engine, [tokens(step)])
        oracle.step([tokens(step)])
        engine.save_checkpoint(tmp_path)
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_closing_gives_the_weights_back_if_they_may_be_live(attach):
    model = Routed()
    model.experts[0].weight.note = "mine"
    calls = []
    model.experts[0].weight.register_hook(calls.append)
    engine = attach(model, stage3())
    train(engine, [ALL_EXPERTS])
    with pytest.raises(zerod.ConfigError, match="belongs to another engine"):
        attach(model, stage3())
    expected = engine.full_state_dict()
    engine.close()
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert_same(model.state_dict(), expected)
    model([0]).backward()
    assert (len(calls), model.experts[0].weight.note) == (2, "mine")

    attach(model, stage3(max_live_parameters=EXPERT)).close()
    with pytest.raises(zerod.ZerodError, match="stayed with the job when its engine closed"):
        model([0])


def test_a_parameter_that_cannot_be_released_stays_with_a_warning(attach, caplog):
    model = Routed()
    oracle, view = Oracle(model, calm_adamw), model.experts[0].weight.t()
    engine = attach(model, stage3())
    assert "experts.0.weight and 0 more stay in memory" in caplog.text
    train(engine, [ALL_EXPERTS])
    oracle.step([ALL_EXPERTS])
    assert oracle.error(engine.full_state_dict()) < 1e-4
    assert view._base is model.experts[0].weight


@pytest.mark.parametrize("gathered", [False, True])
def test_data_can_be_put_aside_and_swapped(attach, gathered):
    engine = attach(Routed(), stage3())
    first, second, third = (expert.weight for expert in engine.experts[:3])
    expected = [weight.clone() for weight in (first, third, second)]
    with zerod.zero.GatheredParameters(engine.parameters(), enabled=gathered):
        aside, first.data = first.data, torch.ones(64, 64)
        assert first.eq(1).all()
        first.data = aside
        second.data, third.data = third.data, second.data
    engine.step()
    assert all(map(torch.equal, (first, second, third), expected))


def test_a_plain_tensor_cannot_be_given_a_released_ones_memory(attach):
    weight, plain = attach(Routed(), stage3()).experts[0].weight, nn.Linear(64, 64)
    with pytest.raises(zerod.ZerodError, match=r"assign a clone\(\)"):
        plain.weight.data = weight.data


def test_a_functional_call_and_an_interrupted_forward_leave_no_trace(attach):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = Language()
    engine = attach(model, stage3())
    other = dict(Language(seed=1).named_parameters()) | dict(Language(seed=1).named_buffers())
    assert torch.func.functional_call(model, other, tokens(0)) == Language(seed=1)(tokens(0))
    with model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        engine(tokens(0))
    model.frozen.requires_grad_(True)
    assert train(engine, [tokens(0)]).outcome == "applied"
