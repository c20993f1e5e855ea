"""A daemon stays within --memory, and `python -m zerod plan` foretells what is measured."""

import contextlib
import ctypes
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import zerod
from heavy import MIB, NVME, Heavy, disk_traffic, resident_bytes
from oracle import make_config, train
from planning import plan_of, run_plan
from processes import BIN, run

SLACK_BYTES = 100 * MIB


def work(engine, directory):
    train(engine, [1.0])
    engine.save_checkpoint(directory, client_state={"large": "x" * 8_000_000}, wait=False)
    train(engine, [2.0])
    engine.load_checkpoint(directory)
    train(engine, [2.0])
    engine.close()


@pytest.mark.parametrize(
    "tier, transport, millions, counts",
    [("cpu", "shm", 20, (1, 4)), ("nvme", "shm", 20, (1, 4)), ("nvme", "grpc", 6, (24,))],
)
def test_the_budget_holds_through_training_saving_and_loading(
    start_daemon, tmp_path, tier, transport, millions, counts
):
    config = make_config(zerod={"address": "127.0.0.1:1", "transport": transport})
    if tier == "nvme":
        config["zero_optimization"] = NVME
    plan = plan_of(tmp_path, config, millions, "--trainers", counts[-1])
    budget_bytes = plan["daemon_least_budget_bytes"]
    flags = ["--nvme-dir", tmp_path / "nvme", "--checkpoint-root", tmp_path / "1"]
    daemon = start_daemon("--memory", str(budget_bytes), "--log-level", "error", *flags)
    for count in counts:
        config["zerod"] |= {"address": daemon.address, "job": str(count), "min_trainers": count}
        models = [Heavy(millions) for _ in range(count)]
        with ThreadPoolExecutor(count) as threads:
            engines = threads.map(lambda m: zerod.initialize(model=m, config=config)[0], models)
            list(threads.map(work, engines, [tmp_path / str(count)] * count))
        assert daemon.zeroctl("delete", str(count)).returncode == 0
    assert resident_bytes(daemon.process.pid) <= budget_bytes + SLACK_BYTES


def test_a_job_too_large_for_memory_is_refused_with_what_would_help(attach, start_daemon):
    config = make_config(zerod={"address": start_daemon("--memory", "64MiB").address})
    with pytest.raises(zerod.ConfigError, match=r'needs 61\.0 MiB .* 64\.0 MiB free; .*"nvme"'):
        attach(Heavy(4), config)


def test_a_model_larger_than_the_memory_allowed_streams(attach, start_daemon, tmp_path):
    model = torch.nn.Linear(7000, 8000, bias=False)  # One tensor of 214 MiB.
    daemon = start_daemon("--memory", "56MiB", "--nvme-dir", tmp_path / "nvme")
    sgd = ("SGD", {"lr": 1})
    config = make_config(optimizer=sgd, zero_optimization=NVME, zerod={"address": daemon.address})
    engine = attach(model, config)
    expected = model.weight[::100].clone()
    engine.save_checkpoint(tmp_path, "t")
    engine.load_state_dict({"weight": torch.zeros(()).expand(8000, 7000)})
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before_bytes = resident_bytes("self", peak=False)
    engine.load_checkpoint(tmp_path)
    assert resident_bytes("self") - before_bytes < SLACK_BYTES
    assert resident_bytes(daemon.process.pid) < 56 * MIB + SLACK_BYTES
    assert torch.equal(model.weight[::100], expected)
    limit = ["prlimit", f"--data={160 * MIB}", BIN / "zeroctl"]
    for command in (["verify", tmp_path], ["export", tmp_path, tmp_path / "out"]):
        result = run(*limit, *command)
        assert result.returncode == 0, result.stderr


class Counter:
    """A relay on loopback that counts the bytes each way."""

    def __init__(self, target):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.counts = [0, 0]
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                for way in (0, 1):
                    threading.Thread(target=self._pass, args=(ends, way), daemon=True).start()

    def _pass(self, ends, way):
        with contextlib.suppress(OSError), ends[way]:
            while data := ends[way].recv(MIB):
                with self._lock:
                    self.counts[way] += len(data)
                ends[1 - way].sendall(data)
            ends[1 - way].shutdown(socket.SHUT_RDWR)


def start_heavy(state, config, millions):
    """Returns the resident size without the model, once PyTorch has loaded all that it will."""
    mmap_threshold = -3  # Fixed, so that freed gradients do not stay in the heap by chance.
    ctypes.CDLL(None).mallopt(mmap_threshold, MIB)
    train(warm := zerod.initialize(model=Heavy(1), config=make_config())[0], [1.0])
    warm.close()
    del warm
    before_bytes = resident_bytes("self", peak=False)
    dtype = torch.bfloat16 if "bf16" in config else torch.float32
    state.engine = zerod.initialize(model=Heavy(millions, dtype), config=config)[0]
    return before_bytes


def steps(state, count, accumulation):
    for _ in range(count):
        train(state.engine, [1.0] * accumulation)


@pytest.mark.parametrize(
    "memory, settings",
    [
        (None, {"stage": 2}),
        (None, {"stage": 1, "accumulation": 2, "bf16": {"enabled": True}}),
        ("900MiB", {"zero_optimization": NVME}),
        ("320MiB", {"zero_optimization": NVME, "accumulation": 2, "bf16": {"enabled": True}}),
    ],
    ids=["cpu", "cpu, bf16, stage 1", "nvme, cached", "nvme, bf16"],
)
def test_the_plan_is_within_a_tenth_of_what_is_measured(
    start_daemon, launch, tmp_path, memory, settings
):
    millions, accumulation = 120 if "bf16" in settings else 70, settings.get("accumulation", 1)
    config = make_config(zerod={"address": "127.0.0.1:1", "transport": "grpc"}, **settings)
    plan = plan_of(tmp_path, config, millions, *(["--memory", memory] if memory else []))
    daemon = start_daemon(
        "--memory", str(plan["daemon_budget_bytes"]), "--nvme-dir", tmp_path / "nvme"
    )
    idle_bytes = resident_bytes(daemon.process.pid)
    (trainer,) = launch(1, alone=True)
    with contextlib.closing(Counter(daemon.address)) as relay:
        config["zerod"]["address"] = relay.address
        bare_bytes = trainer.call(start_heavy, config, millions)
        trainer.call(steps, 1, accumulation)
        before = [*relay.counts, *disk_traffic(daemon.process.pid)]
        trainer.call(steps, 1, accumulation)
        after = [*relay.counts, *disk_traffic(daemon.process.pid)]
        pushed, fetched, read, written = (b - a for a, b in zip(before, after, strict=True))
        measured = {
            "trainer_memory_bytes": resident_bytes(trainer.pid) - bare_bytes,
            "daemon_memory_bytes": resident_bytes(daemon.process.pid) - idle_bytes,
            "daemon_disk_bytes": sum(file.stat().st_size for file in tmp_path.glob("nvme/*")),
            "trainer_push_bytes": pushed,
            "daemon_receive_bytes": pushed,
            "trainer_fetch_bytes": fetched,
            "daemon_send_bytes": fetched,
        }
    if memory and written:  # Otherwise the directory is on no disk that the kernel counts for.
        measured["disk_write_bytes"] = written
        least = plan["disk_read_bytes"]
        assert 0.9 * least < read < 1.1 * (least + plan["disk_reread_bytes"])
    assert {key: plan[key] for key in measured} == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_plan_holds_for_several_trainers_and_daemons(start_daemon, tmp_path, replicas):
    config = make_config(zerod={"address": "127.0.0.1:1", "transport": "shm", "replicas": replicas})
    plan = plan_of(tmp_path, config, 30, "--trainers", 3, "--daemons", 2)
    flags = ["--memory", str(plan["daemon_least_budget_bytes"])]
    daemons = [first := start_daemon(*flags), start_daemon(*flags, "--join", first.address)]
    idle_bytes = [resident_bytes(daemon.process.pid) for daemon in daemons]
    config["zerod"] |= {"address": first.address, "job": "j", "min_trainers": 3}
    models = [Heavy(30) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        engines = list(threads.map(lambda m: zerod.initialize(model=m, config=config)[0], models))
        list(threads.map(train, engines, [[1.0]] * 3))
    for engine in engines:
        engine.close()
    for daemon, idle in zip(daemons, idle_bytes, strict=True):
        measured = resident_bytes(daemon.process.pid) - idle
        assert plan["daemon_memory_bytes"] == pytest.approx(measured, rel=0.1)


def test_the_batch_sizes_imply_the_trainers(tmp_path):
    sizes = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 4}
    for more, flags, trainers, pushes in [
        ({}, [], 16, 1),
        ({"gradient_accumulation_steps": 2}, [], 8, 2),
        ({}, ["--trainers", 4], 4, 4),
    ]:
        config = sizes | more | {"zero_optimization": {"stage": 2}}
        plan = plan_of(tmp_path, config, 7000, "--daemons", 4, *flags)
        assert (plan["trainers"], plan["trainer_push_bytes"]) == (trainers, pushes * 28e9)
        assert plan["daemon_receive_bytes"] == 16 * 7e9
        assert plan["daemon_memory_bytes"] == pytest.approx(28e9, rel=0.02)


def test_the_plan_for_gpus_has_the_state_there_unless_it_is_offloaded(tmp_path, monkeypatch):
    monkeypatch.delenv("ZEROD_DEVICE")
    config = {"bf16": {"enabled": True}, "zerod": {"transport": "nccl"}}
    plan = plan_of(tmp_path, config, 1000, "--gpu", "--trainers", 8)
    assert (plan["tier"], plan["team_size"]) == ("gpu", 8)
    assert plan["daemon_gpu_bytes"] == pytest.approx((16 + 2 / 256) * 1e9, rel=1e-6)
    assert plan["daemon_memory_bytes"] < 0.4e9
    assert plan["daemon_least_gpu_budget_bytes"] == pytest.approx(16e9 * 16 / 15, rel=0.02)
    config["zero_optimization"] = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    plan = plan_of(tmp_path, config, 1000, "--gpu")
    assert (plan["tier"], plan["daemon_gpu_bytes"]) == ("cpu", 0)


@pytest.mark.parametrize("overlaps, bucket_bytes", [(False, 2 + 4), (True, 2 + 4 + 2 * 2)])
def test_the_plan_counts_a_teams_buckets(tmp_path, overlaps, bucket_bytes):
    def memory_bytes(team):
        settings = {"team": team, "overlap_step": overlaps}
        config = make_config(bf16={"enabled": True}, zerod=settings)
        return plan_of(tmp_path, config, 4800, "--trainers", 8)["trainer_memory_bytes"]

    assert memory_bytes("world") - memory_bytes("none") == 10**8 * bucket_bytes


def test_the_plan_fails_for_what_training_would_refuse(tmp_path, capsys):
    for config, flags, cause in [
        ({"zero_optimisation": {}}, [], "did you mean zero_optimization"),
        ({"train_batch_size": 3}, ["--trainers", 2], "must be the product"),
        ({"zero_optimization": NVME}, [], "nvme_path is missing"),
        ({"scheduler": {"type": "StepLR"}}, [], "do not suit StepLR"),
        ({"zerod": {"checkpoint": {"dir": "a"}}}, [], "every_steps is missing"),
        ({"zerod": {"replicas": 2}}, [], "zerod.replicas is 2, but --daemons is 1"),
        ({}, ["--memory", "1GiB"], "does not fit --memory 1.0 GiB"),
    ]:
        assert run_plan(tmp_path, config, "--parameters", "7e9", *flags)[0] == 1
        assert cause in capsys.readouterr().err
    result = run(
        sys.executable, "-m", "zerod", "plan", tmp_path / "config.json", "--parameters", "7e9"
    )
    assert result.returncode == 0 and "Memory per daemon" in result.stdout


def with_names(count, length):
    model = torch.nn.Module()
    for index in range(count):
        model.register_parameter(f"{index:p>{length}}", torch.nn.Parameter(torch.ones(4)))
    return model


def test_the_budget_counts_the_names_of_tensors(attach, start_daemon, tmp_path):
    daemon = start_daemon("--memory", "64MiB", "--checkpoint-root", tmp_path)
    config = make_config(zerod={"address": daemon.address})
    with pytest.raises(zerod.ConfigError, match=r"names of 20000 tensors take .* is 64\.0 MiB"):
        attach(with_names(20000, 500), config)
    before_bytes = resident_bytes(daemon.process.pid, peak=False)
    with open(f"/proc/{daemon.process.pid}/clear_refs", "w") as peak:
        peak.write("5")
    attach(with_names(3000, 500), config).save_checkpoint(tmp_path)
    assert resident_bytes(daemon.process.pid) - before_bytes <= 64 * MIB


@pytest.mark.parametrize(
    "count, length, message",
    [(2**18 + 1, 1, "262145 tensors, and the limit is 262144"), (2**15 + 1, 512, "limit is 16")],
)
def test_too_many_names_are_refused_before_any_daemon_is_asked(count, length, message):
    model, value = torch.nn.Module(), torch.nn.Parameter(torch.ones(1))
    model._parameters.update({f"{index:p>{length}}": value for index in range(count)})
    with pytest.raises(zerod.ConfigError, match=message):
        zerod.initialize(model=model, config=make_config(zerod={"address": "127.0.0.1:1"}))


def test_the_plan_counts_the_state_of_an_optimizer_that_runs_in_the_trainers(attach, tmp_path):
    for config, make, flags in [
        ({"optimizer": {"type": "Muon"}}, None, []),
        ({}, torch.optim.Adamax, ["--state-bytes", 8]),
    ]:
        model = torch.nn.Sequential(*(torch.nn.Linear(100, 1000, bias=False) for _ in range(40)))
        engine = attach(model, config, optimizer=make)
        measured = sum(s.memory_bytes for s in engine._connection.trainer.admission.shards)
        plans = [plan_of(tmp_path, config, millions, *flags) for millions in (4, 8)]
        planned = plans[1]["daemon_memory_bytes"] - plans[0]["daemon_memory_bytes"]
        assert planned == pytest.approx(measured, rel=0.1)
