"""How many collectives a step of Llama 7B takes on eight GPUs.

The ranks are threads, and their tensors are on the meta device. The team's code and its Gloo rounds
are real. The GPUs, NCCL and the daemon that has the state on those GPUs are doubles.
"""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers

from oracle import make_config
from teamwork import count_calls
from zerod import _native
from zerod._config import load_config
from zerod._model.tensors import JobTensor, walk
from zerod._parallel.team import Team
from zerod._weights.arrivals import Arrivals
from zerod._weights.delivery import delivery_for

RANKS = 8
META = torch.device("meta")
CHUNK = 1 << 18
STRIPES = 16 * RANKS  # As the coordinator deals them to GPUs.


def make_llama():
    with META:
        return transformers.LlamaForCausalLM(transformers.LlamaConfig()).bfloat16()


@pytest.fixture(scope="module")
def backward_order():
    """The parameters' numbers, as autograd finishes their gradients."""
    model, order = make_llama(), []
    assert sum(parameter.numel() for parameter in model.parameters()) == 6_738_415_616
    for index, parameter in enumerate(model.parameters()):
        parameter.register_post_accumulate_grad_hook(lambda _, index=index: order.append(index))
    tokens, mask = torch.zeros(1, 4, dtype=int, device=META), torch.zeros(1, 1, 4, 4, device=META)
    model(tokens, attention_mask=mask.bfloat16(), use_cache=False).logits.sum().backward()
    return order


class Hardware:
    """A rank's GPU with its streams and events, its NCCL backend, and its connection to the job."""

    device, usable = META, True

    def __init__(self, rank, tensors):
        self.uuid, self.lock = str(rank), threading.RLock()
        self.accelerator = self.trainer = self.transfers = self.membership = self.team_loss = self
        self.operations, self.moved = Counter(), Counter()
        self.log = []
        gpus = list(map(str, range(RANKS)))
        shard = SimpleNamespace(gpus=gpus, transport=_native.Transport.shm)
        self.admission = SimpleNamespace(shards=[shard])
        self._sizes = [tensor.shape.numel() for tensor in tensors]
        self._starts = [0, *accumulate(self._sizes)]

    def chunks(self, tensor):
        size, start, total = self._sizes[tensor], self._starts[tensor], self._starts[-1]
        return [
            SimpleNamespace(
                elements=min(CHUNK, size - offset),
                shard=0,
                gpu=1 + (start + offset) * STRIPES // total % RANKS,
            )
            for offset in range(0, size, CHUNK)
        ]

    def push(self, arrays, is_partition):
        self.moved["pushed"] += sum(values.numel() for _, values in arrays)

    def start_fetch(self, arrays, is_partition):
        self.moved["fetched"] += sum(values.numel() for _, values in arrays)
        self.log.append("fetch")
        return len(self.log)

    def allgather(self, outputs, _):
        self.log.append("gather")
        return self._group("ncclBroadcast", *outputs)

    def reduce_scatter(self, _, inputs):
        return self._group("ncclReduce", *inputs)

    def _group(self, operation, shares):
        assert len(shares) == RANKS and all(map(len, shares))
        self.operations[operation] += len(shares)
        self.operations[f"{operation} with values"] += sum(len(share) > 1 for share in shares)
        return self

    def _itself(self, *_, **__):
        return self

    def defer_failure(self, call):
        return call()

    naming = nullcontext
    query = is_completed = lambda _: True
    is_cut_off = has_failed = lambda _: False
    make_current = current_stream = set_stream = wait_stream = wait_event = record_event = _itself
    adopt = broadcast = wait = abort = abandon = _itself
    note_wait = note_partition = await_fetch = remember = resume = _itself


def fetch_none(values):
    assert not values, "the team left some weights to each rank"


def train(rank, model, store, overlaps, backward_order, own):
    """Makes the calls that the engine makes in three steps, and returns each one's counts."""
    tensors = [
        JobTensor(i, [name], _native.Kind.TRAINABLE, p.dtype, META, p.shape, 0, owner, attribute, p)
        for i, (name, owner, attribute, p) in enumerate(walk(model))
    ]
    source = make_config(zerod={"overlap_step": overlaps})
    config = load_config(source, world_size=RANKS, environ={}, has_gpu=lambda: True)
    own.hardware = hardware = Hardware(rank, tensors)
    team = Team(
        SimpleNamespace(rank=rank, launch_ranks=range(RANKS), store=store), config, hardware
    )
    try:
        team.partition(tensors)
        weights = delivery_for(team, tensors, Arrivals(model, hardware, hardware, None), overlaps)
        counts, steps = count_calls(team), []
        for _ in range(3):
            with team.backward_pass(is_last=True):
                for tensor in map(tensors.__getitem__, backward_order):
                    team.send_gradient(tensor, tensor.value().detach(), (None, 1, 1, False), None)
            team.barrier("step")
            team.confirm()
            team.any(False)  # The stepper asks twice whether a rank is cut off.
            values = {tensor.id: tensor.value() for tensor in tensors}
            weights.bring(values, values.keys(), values.keys() if overlaps else set(), fetch_none)
            team.any(False)
            if overlaps:
                assert "gather" not in hardware.log and weights.begin_forward()
                for tensor in tensors:
                    tensor.value().detach()
                weights.end_forward(failed=False)
            assert hardware.log == sorted(hardware.log), "a fetch began after a collective"
            steps.append(counts + hardware.operations + hardware.moved)
            for record in (counts, hardware.operations, hardware.moved, hardware.log):
                record.clear()
        return steps
    finally:
        team.close()


def on_meta(_, shape, dtype, device):
    """A meta tensor cannot be put on a storage of our own, and has no memory anyway."""
    return torch.empty(shape, dtype=dtype, device=device)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_step_takes_at_most_150_nccl_calls_and_10_gloo_rounds(
    monkeypatch, record_property, backward_order, overlaps
):
    own, models = threading.local(), [make_llama() for _ in range(RANKS)]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("zerod._parallel.team.collectives.make_backend", lambda *_: own.hardware)
    monkeypatch.setattr("zerod._parallel.team.nccl.Nccl._side", lambda _: own.hardware)
    # DLPack has no meta.
    monkeypatch.setattr("zerod._parallel.team.scatter.export", lambda tensor: tensor)
    monkeypatch.setattr("zerod._weights.arrivals._without_memory", on_meta)
    run = partial(
        train, store=dist.HashStore(), overlaps=overlaps, backward_order=backward_order, own=own
    )
    with ThreadPoolExecutor(RANKS) as pool:
        by_rank = list(pool.map(run, range(RANKS), models))

    record_property("counts", dict(by_rank[0][0]))
    for by_step in zip(*by_rank, strict=True):
        for counts in by_step:
            assert 0 < counts["reduce_scatter"] + counts["allgather"] + counts["broadcast"] <= 150
            assert 0 < counts["round of allgather"] <= 10
        total = sum(by_step, Counter())
        assert total["pushed"] == total["fetched"] == 6_738_415_616
