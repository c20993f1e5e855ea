"""Whether daemons and a trainer keep their size: memory, descriptors and threads.

Two daemons have tokens and mutual TLS, and this process is the trainer. In each round it

  - trains two jobs that it never leaves, one over each transport;
  - attaches to a third, trains it and leaves;
  - creates a job with a new name, trains it, leaves and deletes it;
  - reads both daemons' metrics, and measures all three processes.

The first quarter of the rounds is warm-up. The medians of the second quarter and of the last are
compared, and the exit status is 1 if any has grown by more than its allowance.
"""

import argparse
import ctypes
import gc
import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

import psutil
import torch
from torch import nn

import zerod
from daemons import BIN, daemon
from trainers import print_versions

TIMEOUT_S = 60
TRANSPORTS = ("shm", "grpc")
WIDTH = 128
# Of a round: on each job that is never left, on the one that is attached to, and on the new one.
STEADY_STEPS, RESUMED_STEPS, NEW_STEPS = 15, 15, 5
# Pools of threads breathe, and malloc's caches for each thread take hundreds of rounds to fill.
ALLOWANCES = {"resident MiB": 1.0, "descriptors": 2, "threads": 2}
# A trainer has an arena for each thread too. Its objects are counted, which is exact.
TRAINER_ALLOWANCES = ALLOWANCES | {"resident MiB": 2.0, "objects": 50}

Sample = dict[tuple[str, str], float]  # By process and quantity.


def make_credentials(directory: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The daemons' settings, and those of a user who is no admin."""
    cert, key = directory / "tls.crt", directory / "tls.key"
    command = ["openssl", "req", "-x509", "-noenc", "-subj", "/CN=zerod"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", str(cert), "-keyout", str(key)]
    subprocess.run(command, check=True, capture_output=True)
    tokens, own = directory / "tokens", directory / "user.token"
    for file in (tokens, own):
        file.touch(mode=0o600)
    own.write_text(f"{secrets.token_hex(16)} user\n")
    tokens.write_text(f"{secrets.token_hex(16)} root\n{own.read_text()}")
    tls = {"tls_ca": str(cert), "tls_cert": str(cert), "tls_key": str(key)}
    return tls | {"token_file": str(tokens)}, tls | {"token_file": str(own)}


def as_flags(settings: dict[str, str]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


@contextmanager
def monitored(settings: dict[str, str]) -> Iterator[tuple[psutil.Process, str]]:
    """Yields the process and its address."""
    with daemon("--metrics-listen=127.0.0.1:0", *as_flags(settings)) as (address, pid):
        yield psutil.Process(pid), address


class User:
    def __init__(self, settings: dict[str, str]) -> None:
        self._settings = settings
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._daemons = json.loads(self.zeroctl("status", "--json"))["daemons"]
        self.steps = self.attachments = 0

    def zeroctl(self, *arguments: str) -> bytes:
        command = [str(BIN / "zeroctl"), *as_flags(self._settings), *arguments]
        return subprocess.check_output(command, timeout=TIMEOUT_S)

    def attach(self, job: str, transport: str) -> closing[zerod.Engine]:
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
            "zero_optimization": {"stage": 2},
            "zerod": {"job": job, "transport": transport, **self._settings},
        }
        self.attachments += 1
        return closing(zerod.initialize(model=model, config=config)[0])

    def train(self, engine: zerod.Engine, steps: int) -> None:
        for batch in torch.randn(steps, 4, WIDTH, device=engine.device):
            engine.backward(nn.functional.mse_loss(engine(batch), batch))
            if (result := engine.step()) is None or result.outcome != "applied":
                sys.exit(f"a step was not applied: {result}")
            self.steps += 1

    def scrape(self) -> None:
        for each in self._daemons:
            url = f"http://{each['metrics_address']}/metrics"
            with self._http.open(url, timeout=TIMEOUT_S) as page:
                page.read()


def measure(processes: dict[str, psutil.Process]) -> Sample:
    # What this process has freed does not count. The daemons are measured as they are.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    sample: Sample = {}
    for name, process in processes.items():
        sample[name, "resident MiB"] = process.memory_info().rss / 2**20
        sample[name, "descriptors"] = process.num_fds()
        sample[name, "threads"] = process.num_threads()
    sample["trainer", "objects"] = len(gc.get_objects())
    return sample


def soak(directory: Path, rounds: int) -> list[Sample]:
    theirs, ours = make_credentials(directory)
    with ExitStack() as stack:
        coordinator, address = stack.enter_context(monitored(theirs))
        second, _ = stack.enter_context(monitored(theirs | {"join": address}))
        processes = {"coordinator": coordinator, "daemon": second, "trainer": psutil.Process()}
        user = User(ours | {"address": address})
        for name in (*TRANSPORTS, "resumed"):
            stack.callback(user.zeroctl, "delete", name)
        steady = [stack.enter_context(user.attach(name, name)) for name in TRANSPORTS]
        gc.freeze()  # Or each collection would walk, and count, all of PyTorch.
        stack.callback(gc.unfreeze)
        samples, began_at = [], time.monotonic()
        for index in range(rounds):
            for engine in steady:
                user.train(engine, STEADY_STEPS)
            with user.attach("resumed", TRANSPORTS[index % 2]) as engine:
                if engine.global_steps != index * RESUMED_STEPS:
                    sys.exit(f"round {index} found the job at step {engine.global_steps}")
                user.train(engine, RESUMED_STEPS)
            with user.attach(f"new-{index}", TRANSPORTS[(index + 1) % 2]) as engine:
                user.train(engine, NEW_STEPS)
            user.scrape()
            user.zeroctl("delete", f"new-{index}")
            samples.append(measure(processes))
    print(
        f"{user.steps:,} steps, {user.attachments} attachments and {rounds} jobs created and "
        f"deleted, in {time.monotonic() - began_at:.0f} s"
    )
    return samples


def report(samples: list[Sample]) -> list[str]:
    """Prints each quarter's medians, and returns what has grown."""
    size = len(samples) // 4
    quarters = [samples[i * size : (i + 1) * size] for i in range(4)]
    print(f"{'':26}{'warm-up':>9}{'second':>9}{'third':>9}{'last':>9}{'growth':>9}")
    grown = []
    for process, quantity in samples[0]:
        medians = [median(sample[process, quantity] for sample in each) for each in quarters]
        growth = medians[3] - medians[1]
        columns = "".join(f"{round(value, 2):9g}" for value in medians)
        print(f"{process:13}{quantity:13}{columns}{round(growth, 2):+9g}")
        if growth > (TRAINER_ALLOWANCES if process == "trainer" else ALLOWANCES)[quantity]:
            grown.append(f"the {process}'s {quantity}")
    return grown


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=200, help="of 50 steps each [200]")
    rounds = parser.parse_args().rounds
    if rounds < 4:
        parser.error("--rounds must be at least 4")
    for name in [name for name in os.environ if name.startswith("ZEROD_")]:
        del os.environ[name]  # They would override the settings.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the daemons would stay.
    torch.set_num_threads(1)
    logging.getLogger("zerod").setLevel(logging.WARNING)
    print_versions("torch", "zerod")
    with tempfile.TemporaryDirectory() as directory:
        grown = report(soak(Path(directory), rounds))
    if grown:
        sys.exit(f"Not flat: {', '.join(grown)}.")
    print("All are flat.")


if __name__ == "__main__":
    main()
