"""Edits of a model's values and changes of its tensors, against plain PyTorch."""

import copy
import io
import resource
import signal

import pytest
import torch
from torch import nn

import habits
import remote
import zerod
from checkpoint_files import manifest_of, names_in, read_slot
from habits import HABITS, batch, practise
from models import RELEASE_ALL
from oracle import Dot, assert_same, make_config, train
from processes import BIN, run, together
from zerod._model.sparse import dense_parts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def config_of(stage, **settings):
    zero = RELEASE_ALL | {"stage": stage}
    return make_config(optimizer=None, clip=0, zero_optimization=zero, zerod=settings)


def start(model, config):
    return zerod.initialize(model=model, optimizer=model.make_optimizer(), config=config)[0]


def dense(state):
    parts = (part for item in state.items() for part in dense_parts(*item))
    return {name: value.detach().to(torch.float32, copy=True) for name, value in parts}


def assert_close(state, expected):
    torch.testing.assert_close(dense(state), dense(expected), rtol=1e-4, atol=1e-5)


def plain(habit, steps):
    model = habit()
    practise(model, model.make_optimizer(), range(steps))
    return model


def compare(_, habit, config, folder):
    """The checkpoint comes right after a change, and training goes on from its optimizer state."""
    engine = start(model := habit(), config)
    try:
        practise(model, engine.optimizer, range(3), engine)
        engine.save_checkpoint(folder, "three")
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # A lower rank that asks late has it written again.
        expected = plain(habit, 3).state_dict()
        assert_close(read_slot(folder / "three", "master"), expected)
        assert_close(engine.full_state_dict(), expected)
        engine.load_checkpoint(folder)
        practise(model, engine.optimizer, range(3, 5), engine)
        assert_close(model.state_dict(), plain(habit, 5).state_dict())
    finally:
        engine.close()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_matches_pytorch(clusters, tmp_path, habit, stage):
    compare(None, habit, config_of(stage, address=clusters[3]), tmp_path)


@pytest.mark.parametrize(
    "stage, settings",
    [(1, {"overlap_step": True}), (2, {"team": "world"}), (3, {"team": "world"})],
    ids=["overlap", "team", "stage3-team"],
)
def test_the_habits_match_pytorch_on_two_ranks(launch, start_daemon, tmp_path, stage, settings):
    """The daemons write a team's checkpoints, and otherwise a trainer does."""
    flags = ("--checkpoint-root", tmp_path) if "team" in settings else ()
    first = start_daemon(*flags)
    start_daemon("--join", first.address, *flags)
    trainers, config = launch(2), config_of(stage, address=first.address, **settings)
    for habit in HABITS:
        together(trainers, compare, habit, config, tmp_path / habit.__name__)


def begin(state, habit, config):
    state.engine = start(habit(), config)


def go_on(state, steps):
    practise(state.engine.module, state.engine.optimizer, steps, state.engine)


def save(state, folder, tag, **options):
    state.engine.save_checkpoint(folder, tag, **options)


def shift(state, amount):
    state.engine.net[0].weight.data.add_(amount)


def test_a_save_has_the_edits_of_the_lowest_rank_that_asks(launch, clusters, tmp_path):
    first, second = trainers = launch(2)
    together(trainers, begin, habits.Habit, config_of(2, address=clusters[2]))
    before = habits.Habit().net[0].weight.detach()

    def saved(tag):
        return read_slot(tmp_path / tag, "master")["net.0.weight"]

    second.call(shift, 2)
    second.call(save, tmp_path, "a")
    assert torch.equal(saved("a"), before + 2)
    first.call(save, tmp_path, "a")
    assert torch.equal(saved("a"), before)
    first.call(shift, 1)
    together(trainers, save, tmp_path, "b")
    assert torch.equal(saved("b"), before + 1)
    for tag in "ab":
        text = str(manifest_of(tmp_path / tag))
        assert [name for name in names_in(tmp_path / tag) if name not in text] == ["manifest.json"]

    (tmp_path / "file").touch()
    error = first.submit(save, tmp_path / "file", "c").outcome()
    assert isinstance(error, zerod.CheckpointError) and "file" in str(error)


def _forbid_writing(_):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


def test_a_sole_trainer_that_cannot_write_gives_the_daemon_its_edits(
    launch, start_daemon, tmp_path
):
    [trainer], daemon = launch(1), start_daemon("--checkpoint-root", tmp_path)
    trainer.call(begin, habits.Habit, config_of(2, address=daemon.address))
    trainer.call(shift, 2)
    trainer.call(_forbid_writing)
    trainer.call(save, tmp_path, "t")
    saved = read_slot(tmp_path / "t", "master")["net.0.weight"]
    assert torch.equal(saved, habits.Habit().net[0].weight + 2)


def edit_large_and_save(state, folder):
    for parameter in state.model.parameters():
        parameter.data.neg_()
    pending = state.engine.save_checkpoint(folder, "t", wait=False)
    train(state.engine, [{"scalar": torch.tensor(1.0)}])
    pending.wait()


def test_edits_of_any_shape_are_saved_while_training_goes_on(launch, clusters, tmp_path):
    """The large one has several pieces."""
    torch.manual_seed(0)
    values = {"large": torch.randn(3, 1700, 1701), "scalar": torch.tensor(2.0)}
    trainers = launch(2)
    together(trainers, remote.start, model=Dot(**values), address=clusters[2])
    together(trainers, edit_large_and_save, tmp_path)
    assert_same(read_slot(tmp_path / "t", "master"), {name: -x for name, x in values.items()})
    run(BIN / "zeroctl", "verify", tmp_path / "t").check_returncode()


def start_narrow(state, stage, address):
    state.model = Dot(w=torch.tensor([1 / 3, 1 / 7]), v=torch.tensor([1 / 9]))
    config = config_of(stage, address=address) | {"bf16": {"enabled": True}}
    optimizer = torch.optim.SGD(state.model.parameters(), lr=1)
    state.engine = zerod.initialize(model=state.model, optimizer=optimizer, config=config)[0]


def edit_and_save(state, folder):
    state.model.w.data[0] = 2
    state.engine.save_checkpoint(folder, "edited")
    state.engine.load_state_dict(state.model.state_dict())
    return state.engine.full_state_dict()


def test_untouched_masters_keep_their_precision(launch, clusters, tmp_path):
    trainers = launch(2)
    expected = {"v": torch.tensor([1 / 9]), "w": torch.tensor([2, 1 / 7])}
    for stage in (2, 3):
        together(trainers, start_narrow, stage, clusters[1])
        masters = together(trainers, edit_and_save, tmp_path / str(stage))[1]
        assert_same(dict(sorted(masters.items())), expected)
        assert_same(read_slot(tmp_path / str(stage) / "edited", "master"), expected)
        together(trainers, remote.close)


class Merged(habits.Habit):
    """Merging and unmerging an adapter leaves rounding errors in the weights."""

    merges = True

    def prepare(self):
        self.net[0].requires_grad_(False)
        self.register_buffer("last", torch.zeros(8))

    def first(self, inputs):
        self.last = inputs[0] * self.merges
        return inputs

    def after_step(self, optimizer, step):
        for layer in self.net[::2] if self.merges else ():
            layer.weight.data.add_(delta := torch.randn(8, 8)).sub_(delta)


def merge_on_rank_0(state, config):
    engine = start(model := Merged(), config)
    model.merges = state.rank == 0
    practise(model, engine.optimizer, range(3), engine)
    model.after_step = lambda *_: None
    practise(model, engine.optimizer, [3], engine)
    weights = dense(model.state_dict())
    engine.close()
    return weights


def test_one_ranks_temporary_edit_costs_no_batch(launch, clusters):
    trainers, expected = launch(2), plain(Merged, 4).state_dict()
    for stage, team in [(2, "none"), (2, "world"), (3, "none"), (3, "world")]:
        config = config_of(stage, address=clusters[2], team=team)
        first, second = together(trainers, merge_on_rank_0, config)
        assert_same(first, second)
        assert_close(first, expected)


def grow_apart(state, steps):
    state.engine.module.seen = state.engine.seen[: 1 + steps * state.rank]
    go_on(state, range(steps))
    return len(state.engine.seen)


def test_ranks_whose_buffers_differ_in_size_each_keep_their_own(launch, clusters, tmp_path):
    trainers = launch(2)
    together(trainers, begin, habits.GrowingBuffer, config_of(2, address=clusters[1], team="world"))
    together(trainers, go_on, [0])
    assert together(trainers, grow_apart, 2) == [3, 4]
    together(trainers, save, tmp_path, "t")
    assert len(read_slot(tmp_path / "t", "master")["seen"]) == 3


def test_a_new_model_takes_the_shapes_that_its_modules_accept(attach, tmp_path):
    def make(habit):
        model = habit()
        return attach(model, config_of(3), optimizer=model.make_optimizer())

    for habit in (habits.Observers, habits.Sparse, habits.GrowingBuffer):
        first, second = make(habit), make(habit)
        practise(first.module, first.optimizer, range(2), first)
        first.save_checkpoint(tmp_path, habit.__name__)
        if habit is habits.GrowingBuffer:  # PyTorch refuses it too.
            with pytest.raises(zerod.CheckpointError, match="seen"):
                second.load_checkpoint(tmp_path, load_module_strict=False)
            assert_close(second.full_state_dict(), habit().state_dict())
            continue
        second.load_checkpoint(tmp_path)
        practise(second.module, second.optimizer, [2], second)
        assert_close(second.full_state_dict(), plain(habit, 3).state_dict())


def test_a_snapshot_fills_sparse_and_float8_tensors(attach, start_daemon):
    address = start_daemon().address
    for habit in (habits.Sparse, habits.Float8):
        model, config = habit(), config_of(2, address=address, job=habit.__name__)
        attach(model, config, optimizer=model.make_optimizer())
        other = habit()
        for _, value in (p for item in other.state_dict().items() for p in dense_parts(*item)):
            value.zero_()
        with zerod.connect(address, habit.__name__).snapshot() as view:
            view.load_into(other)
        assert torch.equal(other(batch(0)), model(batch(0)))


def test_a_daemon_whose_tensors_were_all_removed_leaves_the_job(attach, start_daemon):
    start_daemon("--join", (first := start_daemon()).address)
    model = Dot(small=torch.ones(2), large=torch.ones(1 << 20))
    engine = attach(model, make_config(zerod={"address": first.address}))
    assert len(first.job()["shards"]) == 2
    del model.large
    for _ in range(2):
        assert train(engine, [{"small": torch.ones(2)}]).outcome == "applied"
    assert (first.job()["parameters"], len(first.job()["shards"])) == (2, 1)


def test_a_removed_parameter_keeps_its_values_but_cannot_train(attach):
    engine = attach(model := habits.Removal(), config_of(3), optimizer=model.make_optimizer())
    removed, expected = model.net[3], habits.Removal().net[3]
    del model.net[3]
    engine.backward(model(batch(0)))
    engine.step()
    assert type(removed.weight) is nn.Parameter and torch.equal(removed.weight, expected.weight)
    model.net.append(removed)
    with pytest.raises(zerod.ZerodError, match="lost its optimizer state"):
        model(batch(1))
    del model.net[-1]
    with pytest.raises(zerod.ZerodError, match="is in the optimizer and gets a gradient"):
        engine.backward(model(removed(batch(1))))


def test_a_deterministic_job_takes_changes_only_between_steps(attach):
    model, config = habits.Observers(), config_of(2, deterministic=True) | {"train_batch_size": 1}
    engine = attach(model, config, optimizer=model.make_optimizer(), training_data=[batch(0)] * 2)
    for inputs in engine.training_dataloader:
        if engine.global_steps == 0:
            with pytest.raises(zerod.ZerodError, match=r"a forward pass under torch.no_grad"):
                engine.backward(model(inputs[0]))
        engine.backward(model(inputs[0]))
        assert engine.step().outcome == "applied"


@pytest.mark.parametrize("how", ["wrapped", "in_place", "submodule"])
def test_a_compiled_model_follows_changes_and_a_submodule_does_not(attach, how):
    engine = attach(model := habits.Unfreeze(), config_of(2), optimizer=model.make_optimizer())
    if how == "submodule":
        model.requires_grad_(True)
        with pytest.raises(zerod.ZerodError, match="call the model or the engine"):
            engine.backward(model.net(batch(0)).sum())
        return
    options = {"backend": "eager", "fullgraph": True}
    called = torch.compile(model, **options) if how == "wrapped" else model
    if how == "in_place":
        model.compile(**options)
    practise(called, engine.optimizer, range(2), engine)
    assert_close(model.state_dict(), plain(habits.Unfreeze, 2).state_dict())


def test_a_tie_that_others_could_see_half_updated_is_refused(attach, start_daemon):
    model = habits.TiedData()
    config = config_of(2, address=start_daemon().address, job="shared", elastic=True)
    with pytest.raises(zerod.ConfigError, match=r"same memory.*assign one Parameter to both"):
        attach(model, config, optimizer=model.make_optimizer())


@pytest.mark.parametrize("stage", [2, 3])
def test_a_tie_within_init_holds(attach, stage):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
        model[2].weight.data = model[0].weight.data
        return model, torch.optim.SGD(model.parameters(), lr=0.5)

    with zerod.zero.Init():
        model, optimizer = make()
    engine, (expected, optimizer) = attach(model, config_of(stage), optimizer=optimizer), make()
    for inputs in torch.randn(3, 4, 64):
        engine.backward(model(inputs).square().mean())
        engine.step()
        expected(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(model.state_dict(), expected.state_dict())


def test_at_stage_3_a_late_view_of_a_trained_weight_is_refused(attach):
    model = nn.Linear(4, 4)
    engine = attach(model, make_config(zero_optimization=RELEASE_ALL | {"stage": 3}))
    model.register_buffer("alias", model.weight.detach())
    with pytest.raises(zerod.ZerodError, match="alias was added as a view of weight"):
        engine(torch.ones(4))


def test_copies_of_an_attached_model_are_ordinary(attach):
    engine = attach(model := habits.Habit(), config_of(2), optimizer=model.make_optimizer())
    torch.save(model, file := io.BytesIO())
    assert b"zerod" not in file.getvalue()
    file.seek(0)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(model)):
        assert torch.equal(other(batch(0)), engine(batch(0)))
