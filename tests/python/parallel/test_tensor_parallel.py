"""Models that are split by their `tp_plan`, against plain training in one process."""

import copy
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import remote
import zerod
from checkpoint_files import read_slot
from llamas import distance, make_batch, make_model, make_sample
from models import CALM_ADAMW, calm_adamw
from oracle import CLIP, assert_same, make_config
from processes import BIN, run, together
from zerod._model import lazy
from zerod._parallel.tensor_parallel.tp_plan import make_plan

SPLIT = {"tensor_parallel": {"autotp_size": 2}}


def config_of(stage=2, accumulation=2, **more):
    config = make_config(stage, accumulation, ("AdamW", CALM_ADAMW), **more)
    if stage == 3:  # The norms' weights stay, and only a few of the others fit at once.
        limits = {"param_persistence_threshold": 100, "max_live_parameters": 4000}
        config["zero_optimization"] |= limits | {"gather_16bit_weights_on_model_save": True}
    return config


def train_plainly(model, steps):
    """`steps` has each step's micro-batches. Returns the gradients' norms."""
    optimizer, norms = calm_adamw(model), []
    for batches in steps:
        for batch in batches:
            (model(**batch).loss / len(batches)).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), CLIP)))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def batches_of(step, copies=2):
    return [make_batch(step, copy, micro) for copy in range(copies) for micro in range(2)]


def _start(state, address, config, elastic=False, **model):
    made = make_model(seed=state.rank, **model)
    remote.start(state, config, made, address=address, elastic=elastic)
    return {name: tuple(value.shape) for name, value in state.model.named_parameters()}


def _train(state, steps):
    engine, norms = state.engine, []
    for step in steps:
        for micro in range(2):
            engine.backward(engine(**make_batch(step, engine.data_parallel_rank, micro)).loss)
            result = engine.step()
        norms.append(result.grad_norm)
    return norms


def _save(state, path):
    state.engine.save_checkpoint(path / "run")
    if state.rank == 0:
        state.model.save_pretrained(path / "pretrained")
        state.engine.save_16bit_model(path, "weights.safetensors")


def _edit_and_save(state, path):
    state.model.model.layers[0].mlp.down_proj.weight.data.fill_(3)
    with pytest.raises(zerod.CheckpointError, match=r"load_state_dict\({}, strict=False\)"):
        state.engine.save_checkpoint(path, "t")
    for read in (state.model.state_dict, state.engine.full_state_dict):
        with pytest.raises(zerod.ZerodError, match="other ranks have the rest of it"):
            read()
    state.engine.load_state_dict({}, strict=False)
    state.model.model.norm.weight.data.fill_(4)
    state.model.register_buffer("late", torch.ones(2))
    state.engine.save_checkpoint(path, "t")


@pytest.mark.parametrize("stage", [2, 3])
def test_a_save_has_edits_once_split_ones_are_in_the_job(launch, clusters, tmp_path, stage):
    trainers = launch(2)
    together(trainers, _start, clusters[1], config_of(stage, **SPLIT))
    together(trainers, _edit_and_save, tmp_path)
    expected = make_model().state_dict() | {"late": torch.ones(2)}
    expected["model.layers.0.mlp.down_proj.weight"].fill_(3)
    expected["model.norm.weight"].fill_(4)
    assert_same(read_slot(tmp_path / "t", "master"), dict(sorted(expected.items())))


@pytest.mark.parametrize("stage, tied", [(1, False), (2, True), (3, True)])
def test_llama_at_tp_2_by_dp_2(launch, clusters, attach, tmp_path, record_property, stage, tied):
    trainers, options = launch(4), {"tie_word_embeddings": tied, "attention_bias": tied}
    shapes = together(trainers, _start, clusters[2], config_of(stage, **SPLIT), **options)
    heads = [own["model.embed_tokens.weight" if tied else "lm_head.weight"] for own in shapes]
    is_planned = "lm_head" in make_model(**options).tp_plan  # Not in transformers 5.0.
    assert heads == ([(51, 32), (50, 32)] * 2 if is_planned else [(101, 32)] * 4)
    assert shapes[1]["model.layers.0.mlp.down_proj.weight"] == (32, 24)
    norms = together(trainers, _train, range(3))
    together(trainers, _save, tmp_path)

    plain = make_model(**options)
    start = copy.deepcopy(plain.state_dict())
    assert norms == [pytest.approx(train_plainly(plain, map(batches_of, range(3))), rel=1e-5)] * 4
    masters = trainers[3].call(remote.masters)
    record_property("error", distance(masters, plain.state_dict(), start))
    assert distance(masters, plain.state_dict(), start) < 1e-4
    assert_same(trainers[1].call(remote.local_weights), masters)
    assert_same(type(plain).from_pretrained(tmp_path / "pretrained").state_dict(), masters)
    result = run(BIN / "zeroctl", "export", tmp_path / "run", tmp_path / "exported")
    assert result.returncode == 0, result.stderr
    for file in ("weights.safetensors", "exported/model.safetensors"):
        saved = load_file(tmp_path / file)
        assert len(saved) >= len(masters) - tied
        assert_same(saved, {name: masters[name] for name in saved})

    whole = attach(make_model(seed=5, **options), config_of(stage, 4))
    whole.load_checkpoint(tmp_path / "run")
    for batch in batches_of(3):
        whole.backward(whole(**batch).loss)
        whole.step()
    plain = make_model(**options)
    train_plainly(plain, map(batches_of, range(4)))
    assert distance(whole.full_state_dict(), plain.state_dict(), start) < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "phi3", "apertus"])
def test_norms_of_heads_fused_projections_and_activations_that_learn(launch, clusters, family):
    trainers = launch(2)
    together(trainers, _start, clusters[1], config_of(**SPLIT), family=family)
    together(trainers, _train, range(2))
    plain = make_model(family)
    train_plainly(plain, (batches_of(step, 1) for step in range(2)))
    error = distance(
        trainers[0].call(remote.masters), plain.state_dict(), make_model(family).state_dict()
    )
    assert error < 1e-4


def _start_with_a_slope(state, address):
    model = make_model()
    model.model.layers[0].mlp.act_fn = nn.PReLU()  # Its gradient is summed.
    mlp = model.model.layers[1].mlp
    mlp.slope = nn.PReLU()
    mlp.act_fn.register_forward_hook(lambda *passed: mlp.slope(passed[-1]))
    remote.start(state, config_of(**SPLIT), model, address=address)


def test_a_parameter_that_the_plan_forgot_is_an_error_and_changes_nothing(launch, clusters):
    trainers = launch(2)
    together(trainers, _start_with_a_slope, clusters[1])
    before = trainers[0].call(remote.masters)
    for trainer in [trainer.submit(_train, [0]) for trainer in trainers]:
        assert "layers.1.mlp.slope.weight has another gradient on each" in str(trainer.outcome())
    assert {result.outcome for result in together(trainers, remote.finish_step)} == {"void"}
    assert_same(trainers[0].call(remote.masters), before)


def _train_on_the_loader(state, address, config):
    data = [make_sample(index) for index in range(10)]
    config = config | {"zerod": {"address": address, "loader": {"shuffle": False}}}
    engine, _, loader, _ = zerod.initialize(model=make_model(), training_data=data, config=config)
    seen = []
    for batch in loader:
        seen.append(batch["input_ids"])
        engine.backward(engine(**batch).loss)
        engine.step()
    return torch.cat(seen), engine.full_state_dict()


def test_the_loader_deals_to_groups(launch, clusters):
    sizes = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 2}
    results = together(
        launch(4), _train_on_the_loader, clusters[1], config_of(2, 1, **sizes, **SPLIT)
    )
    seen = [own for own, _ in results]
    assert torch.equal(seen[0], seen[1]) and torch.equal(seen[2], seen[3])
    assert (len(seen[0]), len(seen[2])) == (6, 4)
    pairs = [
        torch.utils.data.default_collate([make_sample(i), make_sample(i + 1)])
        for i in range(0, 10, 2)
    ]
    plain = make_model()
    train_plainly(plain, [pairs[:2], pairs[2:4], pairs[4:]])
    assert distance(results[2][1], plain.state_dict(), make_model().state_dict()) < 1e-4


def _load_and_edit(state, weights):
    state.engine.load_state_dict(weights)
    loaded = state.engine.full_state_dict()
    if state.rank == 1:
        state.model.model.layers[0].mlp.down_proj.weight.data[0] = 7
    state.engine.optimizer.param_groups[0]["lr"] = 0
    _train(state, [0])
    return loaded, state.model.state_dict()


@pytest.mark.parametrize("stage", [2, 3])
def test_whole_weights_can_be_loaded_and_a_slice_edited(launch, clusters, stage):
    trainers, weights = launch(2), make_model(seed=9).state_dict()
    together(trainers, _start, clusters[2], config_of(stage, **SPLIT))
    for loaded, edited in together(trainers, _load_and_edit, weights):
        assert_same(loaded, weights)
        expected = copy.deepcopy(weights)
        expected["model.layers.0.mlp.down_proj.weight"][0, 24:] = 7
        assert_same(edited, expected)


def _load_and_count_live(state, weights):
    """Returns the masters after a load, and the most elements that a step has held at once."""
    state.engine.load_state_dict(weights)
    masters, released, live = state.engine.full_state_dict(), state.engine._weights.released, []

    def count(*_):
        live.append(sum(v.numel() for unit in released.cache.units for v in unit.values.values()))

    for layer in state.model.modules():
        if isinstance(layer, nn.Linear):
            assert lazy.backing_of(layer.weight) is not None
            layer.register_forward_hook(count)
            layer.weight.register_hook(count)
    _train(state, range(2))
    return masters, max(live)


def test_at_stage_3_slices_are_released_and_masters_keep_their_precision(launch, clusters):
    trainers, weights = launch(2), make_model(seed=9).state_dict()
    together(trainers, _start, clusters[2], config_of(3, bf16={"enabled": True}, **SPLIT))
    for masters, most_live in together(trainers, _load_and_count_live, weights):
        assert_same(masters, weights)
        assert 0 < most_live <= 4000


def _step_apart(state, what):
    batch, loss_factor = make_batch(0), 1 + state.rank * (what == "losses")
    if what == "batches":
        batch["input_ids"] = make_batch(state.rank)["input_ids"]
    noise = state.rank * (what == "hidden states")
    with state.model.model.norm.register_forward_hook(lambda *passed: passed[-1] + noise):
        loss = state.engine(**batch).loss
    state.engine.backward(loss * 0 if what == "hidden states" else loss * loss_factor)
    return state.engine.step()


def test_ranks_of_a_group_that_disagree_get_an_error_and_change_nothing(launch, clusters):
    trainers = launch(2)
    together(trainers, _start, clusters[1], config_of(2, 1, **SPLIT), attention_dropout=0.1)
    cases = ["batches", "batches", "losses"]  # The first forward is checked at once.
    cases += ["hidden states"] * ("lm_head" in make_model().tp_plan)
    for number, what in enumerate(cases):
        before = trainers[0].call(remote.masters)
        for trainer in [trainer.submit(_step_apart, what) for trainer in trainers]:
            assert f"different {what}" in str(trainer.outcome())
        if number > 0:
            assert {result.outcome for result in together(trainers, remote.finish_step)} == {"void"}
        assert_same(trainers[0].call(remote.masters), before)
        together(trainers, _train, [1])


def test_a_group_is_lost_as_one_and_the_other_goes_on(launch, clusters):
    trainers = launch(4)
    together(trainers, _start, clusters[1], config_of(**SPLIT), elastic=True)
    together(trainers, _train, [0])
    trainers[3].kill()
    norms = together(trainers[:2], _train, [9, 1])
    assert norms[0][0] == 0
    assert isinstance(trainers[2].submit(_train, [1]).outcome(), RuntimeError | zerod.ZerodError)
    plain = make_model()
    train_plainly(plain, [batches_of(0), batches_of(1, 1)])
    assert (
        distance(trainers[0].call(remote.masters), plain.state_dict(), make_model().state_dict())
        < 1e-4
    )


def _train_and_die_in_forward(state):
    state.model.model.layers[1].register_forward_pre_hook(lambda *_: os._exit(1))
    _train(state, [1])


def test_the_rest_of_a_group_get_an_error_and_can_save(launch, clusters, attach, tmp_path):
    survivor, victim = trainers = launch(2)
    together(trainers, _start, clusters[1], config_of(**SPLIT))
    together(trainers, _train, [0])
    victim.submit(_train_and_die_in_forward)
    for _ in range(2):
        error = survivor.submit(_train, [1]).outcome()
        assert isinstance(error, zerod.TrainerLost) and "rank 1" in str(error), repr(error)
    survivor.call(_save, tmp_path)
    resumed, plain = attach(make_model(seed=5), config_of()), make_model()
    resumed.load_checkpoint(tmp_path / "run")
    train_plainly(plain, [batches_of(0, 1)])
    assert distance(resumed.full_state_dict(), plain.state_dict(), make_model().state_dict()) < 1e-4


@pytest.mark.parametrize("stage", [2, 3])
def test_a_group_rejoins_after_its_daemon_has_restarted(launch, cluster, stage):
    trainers = launch(2)
    together(trainers, _start, cluster.coordinator.address, config_of(stage, **SPLIT))
    together(trainers, _train, [0])
    cluster.stop("a")
    cluster.start("a")
    together(trainers, _train, [1])
    plain = make_model()
    train_plainly(plain, [batches_of(0, 1), batches_of(1, 1)])
    assert (
        distance(trainers[1].call(remote.masters), plain.state_dict(), make_model().state_dict())
        < 1e-4
    )


def _with_lora():
    import peft

    return peft.get_peft_model(make_model(), peft.LoraConfig(target_modules=["q_proj"]))


def _with_style(style):
    model = make_model()
    model._tp_plan = {"model.layers.*.mlp.up_proj": style}
    return model


@pytest.mark.parametrize(
    "make, size, expected",
    [
        (make_model, 4, "k_proj has 2 attention heads, which 4 does not divide"),
        (lambda: make_model(intermediate_size=47), 2, "gate_proj has 47 features"),
        (lambda: nn.Linear(2, 2), 2, "Linear cannot be split: it has no tp_plan"),
        (lambda: make_model("cohere", use_qk_norm=True), 2, "q_norm.weight spans all attention"),
        (_with_lora, 2, r"q_proj is a peft\..*not a plain Linear"),
        (
            lambda: _with_style("packed_colwise"),
            2,
            '"packed_colwise", which zerod does not support',
        ),
        (lambda: _with_style("colwise"), 2, 'both "colwise" and "rowwise"'),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_reason(make, size, expected):
    with pytest.raises(zerod.ConfigError, match=expected):
        make_plan(make(), size)
