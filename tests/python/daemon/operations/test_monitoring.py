"""Metrics, probes, status and logs."""

import json
import re
import socket
import time
from contextlib import ExitStack

import pytest
import torch

import remote
from deployed import CHECKOUT
from heavy import NVME
from metrics import METRICS, Scrape, get, metrics_address
from oracle import Dot, Language, make_config, train
from pki import loopback_tls
from processes import BIN, eventually, run, together
from zerod._parallel.team import collectives


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_bytes_outcomes_memory_and_checkpoints_are_counted(
    attach, start_daemon, tmp_path, monkeypatch, transport
):
    tls, ca = loopback_tls(tmp_path)  # Without TLS, there is no certificate to report.
    monkeypatch.setenv("ZEROD_TLS_CA", ca)
    daemon = start_daemon(*METRICS, *tls, "--nvme-dir", tmp_path, "--memory", "1GiB")
    name, address, size = '../a "b" \\n {c} %s é', metrics_address(daemon), 4 * 2**18
    settings = {"address": daemon.address, "job": name, "transport": transport}
    engine = attach(Dot(w=torch.zeros(size)), make_config(zero_optimization=NVME, zerod=settings))
    before = Scrape(address)
    for value in (1, 1, torch.inf):
        train(engine, [{"w": torch.full([size], float(value))}])
    engine._connection.transfers.abandon("a test")
    assert engine.step().outcome == "void"

    after = Scrape(address)

    def growth(metric, **labels):
        return after.total(metric, **labels) - before.total(metric, **labels)

    counts = [
        after.total("zerod_job_attempts_total", job_name=name, outcome=o)
        for o in ("applied", "skipped", "void")
    ]
    assert counts == [2, 1, 1] and after.total("zerod_job_step") == 3
    assert (
        growth("zerod_transfer_bytes_total", transport=transport, direction="received")
        == 3 * 4 * size
    )
    assert (
        growth("zerod_transfer_bytes_total", transport=transport, direction="sent") == 2 * 4 * size
    )
    assert growth("zerod_transfer_bytes_total") == 5 * 4 * size
    assert after.total("zerod_memory_used_bytes", tier="nvme") >= 16 * size
    assert (
        0
        < after.total("zerod_memory_used_bytes", tier="cpu")
        < after.total("zerod_memory_budget_bytes")
        == 2**30
    )
    eventually(
        lambda: Scrape(address).total("zerod_nvme_bytes_total", direction="written") >= 8 * size
    )

    began = time.monotonic()
    engine.save_checkpoint(tmp_path / "saved")
    assert Scrape(address).total("zerod_job_checkpoint_age_seconds") <= time.monotonic() - began
    train(engine, [{"w": torch.ones(size)}])
    engine.load_checkpoint(tmp_path / "saved")  # A counter does not go back with the job.
    assert Scrape(address).total("zerod_job_attempts_total", outcome="applied") == 3
    page = (CHECKOUT / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r"^\| `(zerod_\w+)`", page, re.MULTILINE)) == after.names()
    assert daemon.zeroctl("delete", "--force", name).returncode == 0
    eventually(lambda: Scrape(address).total("zerod_memory_used_bytes", tier="nvme") == 0)


def test_status_and_metrics_name_the_slowest_trainer_and_its_phase(launch, start_daemon):
    daemon, trainers = start_daemon(*METRICS), launch(2)
    together(trainers, remote.start, address=daemon.address)
    trainers[0].submit(remote.step, 0)
    waited_s = eventually(lambda: (job := daemon.job())["waited_s"] > 0.25 and job["waited_s"])
    trainers[1].call(remote.step, 0)
    trainers[0].result()
    job = daemon.job()
    late = {trainer["rank"]: trainer["lateness_s"] for trainer in job["trainers"]}
    assert late[0] == 0 and late[1] == pytest.approx(job["last_step"]["straggle_s"], abs=1e-3)
    assert late[1] > waited_s - 0.1 and job["last_step"]["measure_s"] > 0
    table = daemon.zeroctl("status").stdout
    assert (
        re.search(r"last step .*: .*straggle", table)
        and f"slowest: rank 1 (pid {trainers[1].pid}" in table
    )

    together(trainers, remote.step, 1)
    scrape = Scrape(metrics_address(daemon))
    assert scrape.total("zerod_job_step_seconds_total", phase="update") > 0
    assert scrape.total("zerod_trainer_lateness_seconds", rank="1") > 0.89 * late[1]


def test_a_slow_rank_of_a_team_is_late_though_all_seal_together(launch, start_daemon):
    daemon, trainers = start_daemon(), launch(2)
    together(trainers, remote.start, address=daemon.address, team="world")
    trainers[0].submit(remote.step, 0)
    while_waiting = trainers[1].call(_step_once_the_other_waits)
    trainers[0].result()
    late = {trainer["rank"]: trainer["lateness_s"] for trainer in daemon.job()["trainers"]}
    assert late[0] == 0 and late[1] > while_waiting / 2


def _step_once_the_other_waits(state):
    """Returns how long that has waited at the least."""
    eventually(lambda: state.engine._connection.team_info.store.check(["waiting/0"]))
    remote.step(state, 0)
    return collectives._LOOK_AROUND_S


def test_idle_connections_do_not_keep_a_probe_waiting(start_daemon):
    host, port = (address := metrics_address(start_daemon(*METRICS))).split(":")
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection((host, port), 60)) for _ in range(100)]
        assert get(address, "/healthz?verbose") == (200, "alive\n")
        assert idle[0].recv(1) == b""
        idle[-1].sendall(b"POST /metrics HTTP/1.1\r\n\r\n")
        assert idle[-1].recv(100).startswith(b"HTTP/1.1 405")


def test_without_its_coordinator_a_daemon_answers_for_itself_and_is_not_ready(attach, cluster):
    shard = cluster.start("b", *METRICS)
    address = metrics_address(shard)
    attach(Language(), make_config(zerod={"address": shard.address, "job": "run"})).close()
    assert [get(address, path)[0] for path in ("/healthz", "/readyz", "/etc/passwd")] == [
        200,
        200,
        404,
    ]
    cluster.stop("a")
    eventually(lambda: get(address, "/readyz")[0] == 503)
    assert get(address, "/healthz")[0] == 200 and Scrape(address).total("zerod_ready") == 0
    status = shard.status()
    assert status["is_partial"] and [each["address"] for each in status["daemons"]] == [
        shard.address
    ]
    assert [(job["name"], job["phase"]) for job in status["jobs"]] == [("run", "suspended")]
    table = shard.zeroctl("status")
    assert "not the whole cluster" in table.stdout and "the coordinator at" in table.stderr
    cluster.start("a")
    eventually(lambda: get(address, "/readyz")[0] == 200)
    assert not shard.status()["is_partial"]


def test_the_log_has_levels_and_a_json_form(attach, start_daemon, capfd):
    daemon, name = start_daemon("--log-format", "json"), 'a "quoted" \\ {} %v é'
    attach(Language(), make_config(zerod={"address": daemon.address, "job": name})).close()
    assert daemon.stop() == 0
    lines = [
        json.loads(line) for line in capfd.readouterr().err.splitlines() if line[:6] != "zerod:"
    ]
    assert {tuple(line) for line in lines} == {("time", "level", "message")}
    assert any(line["message"].startswith(f"job '{name}' created") for line in lines)
    failed = run(
        BIN / "zerod", "--log-format", "json", "--token-file", "/missing", "--listen", "127.0.0.1:0"
    )
    assert json.loads(failed.stderr)["level"] == "error"
    assert start_daemon("--log-level", "warn").stop() == 0 and capfd.readouterr().err == ""


@pytest.mark.parametrize("program", ["zerod", "zeroctl"])
def test_the_help_and_the_manual_have_the_same_flags(program):
    manual = (CHECKOUT / "docs" / "operations.md").read_text()
    section = manual.split(f"## {program}\n")[1].split("\n## ")[0]
    flags = set(re.findall(r"^ +(--[a-z-]+)", run(BIN / program, "--help").stdout, re.MULTILINE))
    assert (
        flags - {"--version"}
        <= set(re.findall(r"`(--[a-z-]+)", section))
        <= flags | {"--force", "--json"}
    )
    assert re.fullmatch(
        rf"{program} [\d.]+\nprotocol 1\nfeatures: .*lamb.*\n",
        run(BIN / program, "--version").stdout,
    )
