"""One of two trainers. Usage: torchrun --nproc-per-node=2 trainer.py ADDRESS

PyTorch, grpcio and zerod each bring their own Protobuf, Abseil or TLS library. The ranks load them
in opposite orders, and then use all of them at once.
"""

import copy
import importlib
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path

RANK = int(os.environ["RANK"])
STEPS = 5
ADAMW = {"lr": 0.01, "weight_decay": 0.1}
LOCKED = {"token_file": "token", "tls_ca": "tls.crt", "tls_name": "zerod"}


def load_extension_alone():
    """`import zerod` would load PyTorch first."""
    package = Path(importlib.util.find_spec("zerod").origin).parent
    (path,) = package.glob("_native*.so")
    spec = importlib.util.spec_from_file_location("zerod._native", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def ask_health_with_grpcio(address):
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    credentials = grpc.ssl_channel_credentials(Path(LOCKED["tls_ca"]).read_bytes())
    options = [("grpc.ssl_target_name_override", LOCKED["tls_name"]), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(address, credentials, options) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 60)
    assert reply.status == reply.SERVING, reply


def children():
    """The programs that this process has started."""
    programs = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                programs.append(stat.with_name("exe").readlink())
        except (FileNotFoundError, ProcessLookupError):
            continue
    return programs


def train_beside_pytorch(settings, after_step):
    import torch
    from torch import nn

    import zerod

    assert Path(zerod.__file__).is_relative_to(sys.prefix), zerod.__file__
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))
    first, plain = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.AdamW(plain.parameters(), **ADAMW)
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": 2},
        "zerod": settings,
    }
    engine, *_ = zerod.initialize(model=model, model_parameters=model.parameters(), config=config)
    for batches in torch.randn(STEPS, 2, 8, 32):
        own = batches[RANK].to(engine.device)
        engine.backward(nn.functional.mse_loss(engine(own), own))
        result = engine.step()
        assert (result.outcome, result.trainers) == ("applied", 2), result
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(batches), batches).backward()
        optimizer.step()
        after_step()
    engine.close()

    ours, theirs, initial = (
        nn.utils.parameters_to_vector(each.parameters()).cpu() for each in (model, plain, first)
    )
    distance = ((ours - theirs).norm() / (theirs - initial).norm()).item()
    assert distance < 1e-4, distance
    return distance


def main(address):
    if RANK == 0:
        load_extension_alone()
    else:
        importlib.import_module("torch")
    ask_health_with_grpcio(address)  # The third is loaded by the first training.

    def check_private_daemon():
        """The child is the daemon itself, and is where its search for NCCL expects."""
        program = Path(sysconfig.get_path("scripts"), "zerod").resolve()
        assert children() == ([program] if RANK == 0 else []), children()

    private = train_beside_pytorch({"transport": "shm"}, check_private_daemon)
    settings = {"address": address, "job": "wheel", "transport": "grpc", **LOCKED}
    locked = train_beside_pytorch(settings, lambda: ask_health_with_grpcio(address))
    print(f"rank {RANK}, from PyTorch's weights: {private:.0e} private, {locked:.0e} with TLS")


if __name__ == "__main__":
    main(sys.argv[1])
