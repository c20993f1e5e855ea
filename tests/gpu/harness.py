"""Models, batches and checks for trainers on a GPU. The oracle is PyTorch on the same GPU."""

import copy
import math
import os

import pytest
import torch

import emulation
import oracle
from gpt2 import Gpt2, Size
from models import CALM_ADAMW, calm_adamw
from oracle import CLIP, Dot, make_config, train

IS_EMULATED = os.getenv("ZEROD_EMULATE_GPU") == "1"
if IS_EMULATED:
    emulation.install()
DEVICE = torch.device(emulation.TYPE if IS_EMULATED else "cuda", 0)
GPU = torch.get_device_module(DEVICE)
STEP_TIMEOUT_S = 20
GPU_BUDGET = ("--gpu", "0", "--gpu-memory", "1GiB")
NCCL_OVER_SOCKETS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
# Its tied embedding is large enough to be pushed once for each use, and ends in a part of a chunk.
TINY = Size(layers=2, width=256, heads=4, vocabulary=16411, positions=32)
BF16 = {"bf16": {"enabled": True}}
# Odd lengths, from within one vector to many chunks.
LENGTHS = {"one": 1, "few": 13, "some": 70_001, "many": 3_000_003}


def core(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.core)


def compute_exactly():
    """No TF32, and no attention kernel that sums in a varying order."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.set_float32_matmul_precision("highest")


def tiny(seed=0):
    return Gpt2(TINY, seed)


def tokens(*seed, device=DEVICE):
    """Few distinct ones, from all over the vocabulary, so that the loss falls."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    picks = torch.randint(100, (2, TINY.positions + 1), generator=generator)
    return (TINY.vocabulary - 1 - 164 * picks).to(device)


def delay(*_):
    """Holds the current stream up for about 20 ms."""
    GPU._sleep(40_000_000)


def split_over_streams(model):
    """The first block's second half runs late, and on a stream of its own."""
    module, side = model.blocks[0].mlp, torch.Stream(DEVICE)
    inner = module.forward

    def forward(hidden):
        main = torch.accelerator.current_stream()
        side.wait_stream(main)
        hidden.record_stream(side)
        with side:
            delay()
            output = inner(hidden)
            output.register_hook(delay)
        main.wait_stream(side)
        output.record_stream(main)
        return output

    module.forward = forward


def dot(lengths=LENGTHS, seed=0):
    torch.manual_seed(seed)
    return Dot(**{name: torch.randn(length) for name, length in lengths.items()})


def branch_over_streams(model):
    """Each term of a `dot` runs late on a stream of its own, and backward never joins them."""
    inner, sides = model.forward, [torch.Stream(DEVICE) for _ in model.parameters()]

    def forward(inputs):
        main, terms = torch.accelerator.current_stream(), []
        # In backward the longest comes last, and fills a bucket that the others began.
        for side, (name, value) in zip(sides, reversed(inputs.items()), strict=True):
            side.wait_stream(main)
            value.record_stream(side)
            with side:
                delay()
                terms.append(inner({name: value}))
                terms[-1].register_hook(delay)
        for side, term in zip(sides, terms, strict=True):
            main.wait_stream(side)
            term.record_stream(main)
        return sum(terms)

    model.forward = forward


def gradients(*seed, lengths=LENGTHS, dtype=torch.float32, device=DEVICE):
    """A batch for `dot`. A real GPU draws it, so that a step is mostly transfers."""
    source = "cpu" if IS_EMULATED else device
    generator = torch.Generator(source).manual_seed(hash(seed) % 2**31)
    return {
        name: (torch.randn(length, generator=generator, device=source) / 8).to(device, dtype)
        for name, length in lengths.items()
    }


def config_for(tier="gpu", stage=2, optimizer=("AdamW", CALM_ADAMW), **more):
    """Buckets are small, and stage 3 keeps only the biases and norms."""
    zero = {"stage": stage, "reduce_bucket_size": 500_000, "allgather_bucket_size": 500_000}
    if stage == 3:
        zero |= {"param_persistence_threshold": 512, "max_reuse_distance": 0}
        zero |= {"prefetch_bucket_size": 500_000}
    if tier != "gpu":
        zero["offload_optimizer"] = {"device": tier}
    return make_config(optimizer=optimizer, zero_optimization=zero, **more)


def on_cpu(state):
    return {key: value.detach().cpu() for key, value in state.items()}


def _differences(state, expected, bounds):
    """Names the tensors that have the most elements out of bounds, and where those are."""
    lines = []
    for key, bound in bounds.items():
        off = (state[key].double() - expected[key].double()).abs().flatten().nan_to_num(math.inf)
        if len(wrong := (off > bound).nonzero().flatten()):
            where = f"{len(wrong)} of {len(off)} elements, from {int(wrong[0])} to {int(wrong[-1])}"
            lines.append((len(wrong), f"{key} is off by {bound:.3g} to {off.max():.3g} in {where}"))
    worst = [line for _, line in sorted(lines, reverse=True)[:6]]
    return "\n".join([f"{len(lines)} of {len(bounds)} tensors differ", *worst])


def assert_same(state, expected):
    assert list(state) == list(expected), (list(state), list(expected))
    is_same = all(torch.equal(state[key], expected[key]) for key in state)
    assert is_same, _differences(state, expected, dict.fromkeys(state, 0))


class Oracle(oracle.Oracle):
    """Takes the norm in fp64: on a CPU, PyTorch's own is off by 1e-3 for tensors this large."""

    def __init__(self, model, make_optimizer=calm_adamw, device=DEVICE, dtype=None):
        super().__init__(copy.deepcopy(model).to(device), make_optimizer, clip=0, dtype=dtype)
        self._device = device
        self.optimizer.register_step_pre_hook(self._clip_exactly)

    def step(self, *arguments, **options):
        super().step(*arguments, **options)
        return self._norm

    def check(self, state, tolerance=1e-4):
        state = {key: value.to(self._device) for key, value in state.items()}
        if not (error := self.error(state)) < tolerance:
            expected = self.master.state_dict()
            moved = {k: (v.double() - self.start[k].double()).abs() for k, v in expected.items()}
            bounds = {key: float(value.max()) / 100 for key, value in moved.items()}
            raise AssertionError(
                f"the error is {error:.3g}; {_differences(state, expected, bounds)}"
            )

    def _clip_exactly(self, *_):
        grads = [p.grad for p in self.master.parameters() if p.grad is not None]
        self._norm = math.sqrt(sum(grad.double().square().sum() for grad in grads))
        torch._foreach_mul_(grads, min(1, CLIP / (self._norm + 1e-6)))


def train_beside(engine, reference, steps, batch=tokens, tolerance=1e-4):
    """Each step has two micro-batches of unequal weight."""
    norms, expected = [], []
    for step in steps:
        batches = [batch(step, 0), batch(step, 1)]
        result = train(engine, batches, [1, 3])
        assert result.outcome == "applied", result
        norms.append(result.grad_norm)
        expected.append(reference.step(batches, [1, 3], scale=result.loss_scale))
    assert norms == pytest.approx(expected, rel=tolerance), f"norms {norms}, not {expected}"


def check_engine(engine, reference, tolerance=1e-4):
    """The masters are the oracle's, and the model's weights are the masters."""
    masters, weights = engine.full_state_dict(), engine.module.state_dict()
    assert {value.device.type for value in masters.values()} == {"cpu"}, "the masters' device"
    reference.check(masters, tolerance)
    assert_same(on_cpu(weights), {key: masters[key].to(weights[key].dtype) for key in masters})


def route(engine):
    """The job's tier, and how this trainer reaches its only daemon."""
    admission = engine._connection.trainer.admission
    (shard,) = admission.shards
    return admission.tier.name, shard.transport.name + "+ipc" * shard.uses_ipc


def usual_route(tier):
    return tier, "shm+ipc" if tier == "gpu" else "shm"


def gpu_bytes(engine):
    return sum(shard.gpu_bytes for shard in engine._connection.trainer.admission.shards)


def elements(model):
    return sum(parameter.numel() for parameter in model.parameters())
