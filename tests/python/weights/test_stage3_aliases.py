"""What shares a weight's memory in PyTorch shares its values at stage 3, and has an address."""

import copy
import ctypes
import io
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import triton.language as tl
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from triton.runtime.interpreter import InterpretedFunction

import zerod
from models import Causal, Routed, calm_adamw, released, stage3
from oracle import Oracle, assert_same, tokens, train
from traffic import fetched_bytes

ROUTE = [0, 1, 2]


def in_memory(engine):
    """The names of the released weights that have memory outside the cache."""
    backings = released(engine).backings.values()
    return [each.name for each in backings if each.exposed is not None or each.edited is not None]


def weight(model, index=1):
    return model.experts[index].weight


def data_from_gathering(model):
    with zerod.zero.GatheredParameters(weight(model)):
        return weight(model).data


def assigned(model):
    weight(model).data = values = torch.full((64, 64), 0.01)
    return values


def part_of_a_vector(model):
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.parameters())
    return vector[4160:8256]


ALIASES = {
    "state_dict": lambda model: model.state_dict()["experts.1.weight"],
    "part of a state_dict": lambda model: model.experts[1].state_dict()["weight"][3:, ::2].t(),
    "numpy": lambda model: torch.from_numpy(weight(model).detach().numpy()),
    "asarray": lambda model: torch.from_numpy(np.asarray(model.state_dict()["experts.1.weight"])),
    "dlpack": lambda model: torch.from_dlpack(weight(model).detach()[5]),
    "dtype and back": lambda model: weight(model).data.view(torch.uint8)[2:].view(torch.float32),
    "complex": lambda model: torch.view_as_real(weight(model).data.view(torch.complex64)),
    "gathered": data_from_gathering,
    "assigned": assigned,
    "vector": part_of_a_vector,
}


@pytest.mark.parametrize("take", ALIASES.values(), ids=ALIASES)
def test_an_alias_follows_the_steps_and_edits_the_weight(attach, take):
    model = Routed()
    oracle, engine = Oracle(model, calm_adamw), attach(model, stage3())
    alias, expected = take(model), take(oracle.master)
    for step in range(3):
        for each in (alias, expected) if step == 1 else ():
            each.mul_(0.5)
        train(engine, [ROUTE])
        oracle.step([ROUTE])
        assert torch.allclose(alias, expected, atol=1e-5)
    assert oracle.error(engine.full_state_dict()) < 1e-4
    del alias
    train(engine, [ROUTE])
    assert in_memory(engine) == []


@pytest.mark.parametrize("within_init", [False, True])
def test_a_state_dict_from_before_initialize_stays_an_alias(attach, within_init):
    with zerod.zero.Init(enabled=within_init):
        model = Routed()
    state, engine = model.state_dict(), attach(model, stage3())
    state["experts.5.weight"].zero_()
    train(engine, [ROUTE])
    assert_same(state, engine.full_state_dict())
    assert not weight(model, 5).any()
    del state
    train(engine, [ROUTE])
    assert in_memory(engine) == []


def test_a_teacher_follows_its_student_through_state_dicts(attach):
    model = Routed()
    model.teacher = copy.deepcopy(model.experts).requires_grad_(False)
    oracle, engine = Oracle(model, calm_adamw), attach(model, stage3())
    for _ in range(3):
        train(engine, [ROUTE])
        oracle.step([ROUTE])
        for each in (model, oracle.master):
            student = each.experts.state_dict()
            for name, value in each.teacher.state_dict().items():
                value.lerp_(student[name], 0.5)
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_a_state_dict_takes_no_memory_and_every_way_to_save_it_works(attach, tmp_path):
    engine = attach(model := Causal("gpt2"), stage3(max_live_parameters=5000))
    train(engine, [tokens(0)])
    before = fetched_bytes(engine)
    state = model.state_dict()
    assert fetched_bytes(engine) == before
    expected, copied = engine.full_state_dict(), copy.deepcopy(state)

    torch.save(state, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded["lm.lm_head.weight"].is_set_to(loaded["lm.transformer.wte.weight"])
    assert_same(loaded, expected)
    safetensors.torch.save_model(model, tmp_path / "whole.safetensors")
    safetensors.torch.load_model(other := Causal("gpt2"), tmp_path / "whole.safetensors")
    assert_same(other.state_dict(), expected)
    model.lm.save_pretrained(tmp_path)
    assert_same(type(model.lm).from_pretrained(tmp_path).state_dict(), other.lm.state_dict())
    assert in_memory(engine) == []

    engine.load_state_dict(state)
    assert_same(engine.full_state_dict(), expected)
    train(engine, [tokens(1)])
    assert_same(copied, expected)
    expected = engine.full_state_dict()
    engine.close()
    assert_same(state, expected)


def from_address(tensor):
    """Reads a tensor as Triton's kernels do."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    address, memory = tensor.data_ptr(), torch.empty(span, dtype=tensor.dtype)
    return partial(_copy, address, memory, tensor.shape, tensor.stride())


def _copy(address, memory, shape, strides):
    ctypes.memmove(memory.data_ptr(), address, memory.numel() * memory.itemsize)
    return memory.as_strided(shape, strides)


class Kernel(torch.autograd.Function):
    """It takes all addresses before it reads any."""

    @staticmethod
    def forward(context, inputs, turned, bias):
        context.save_for_backward(inputs, turned)
        read_weight, read_bias = from_address(turned), from_address(bias.view(torch.int32))
        return inputs @ read_weight() + read_bias().view(torch.float32)

    @staticmethod
    def backward(context, gradient):
        inputs, turned = context.saved_tensors
        return gradient @ from_address(turned)().T, inputs.T @ gradient, gradient.sum(0)


class Fused(nn.Linear):
    def forward(self, inputs):
        return Kernel.apply(inputs, self.weight.t(), self.bias)


class Recomputed(Fused):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=False)


class Writing(nn.Linear):
    def forward(self, inputs):
        ctypes.memset(self.weight.data_ptr(), 0, 64)
        return super().forward(inputs)


class Hooked(nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        outputs.register_hook(lambda gradient: gradient * from_address(self.bias)().exp())
        return outputs


def routed_with(expert):
    model = Routed()
    for each in model.experts:
        each.__class__ = expert
    return model


@pytest.mark.parametrize("expert", [Fused, Recomputed, Writing, Hooked])
@pytest.mark.parametrize("limit", [0, 10**9])
def test_a_kernel_may_take_its_weights_by_address(attach, expert, limit):
    model = routed_with(expert)
    oracle, engine = Oracle(model, calm_adamw), attach(model, stage3(max_live_parameters=limit))
    for _ in range(3):
        train(engine, [ROUTE])
        oracle.step([ROUTE])
    assert oracle.error(engine.full_state_dict()) < 1e-4


@pytest.mark.parametrize("is_part_of_a_vector", [False, True])
def test_a_triton_kernel_reads_a_view_of_its_weight(attach, is_part_of_a_vector):
    class Copying(nn.Linear):
        def forward(self, _):
            InterpretedFunction(copy_row)[(1,)](self.weight[2], row := torch.empty(64))
            return row

    attach(model := routed_with(Copying), stage3())
    if is_part_of_a_vector:
        part_of_a_vector(model)
    assert torch.equal(model.experts[1](None), weight(Routed())[2])


def copy_row(source, target):
    offsets = tl.arange(0, 64)
    tl.store(target + offsets, tl.load(source + offsets))


def test_an_address_keeps_memory_only_until_its_call_returns(attach):
    storages, alive = [], []

    def note(module, *_):
        storages.append(StorageWeakRef(module.weight.untyped_storage()))
        alive.append(sum(not storage.expired() for storage in storages))

    engine = attach(routed_with(Fused), stage3())
    for expert in engine.experts:
        expert.register_forward_hook(note)
        expert.register_full_backward_pre_hook(note)
    engine.backward(engine(list(range(6))))
    assert alive == [1] * 12 and in_memory(engine) == []


def test_a_cpp_function_that_is_no_operator_is_told_what_to_do(attach):
    with pytest.raises(RuntimeError, match="register the function as an operator"):
        torch.to_dlpack(weight(attach(Routed(), stage3()).module))


def test_memory_that_cannot_be_shared_is_refused_while_the_script_holds_it(attach):
    engine = attach(model := Routed(), stage3())
    weight(model).data = weight(model).data.t()
    train(engine, [ROUTE])
    weight(model).data = (held := torch.ones(64, 64)).t()
    with pytest.raises(zerod.ZerodError, match=r"assign tensor\.contiguous\(\)"):
        train(engine, [ROUTE])
    assert held.eq(1).all()


@pytest.mark.parametrize("kept_elements", [0, 4096])
def test_a_tie_after_initialize_is_refused(attach, kept_elements):
    limits = {"param_persistence_threshold": 4096, "model_persistence_threshold": kept_elements}
    engine = attach(model := Routed(), stage3(**limits))
    weight(model, 1).data = weight(model, 0).data
    with pytest.raises(zerod.ZerodError, match=r"same \.data.*assign one Parameter to both"):
        train(engine, [ROUTE])


def by_data(first, second):
    second.weight.data = first.weight.data


def by_a_view(first, second):
    second.weight = nn.Parameter(first.weight.data.t(), first.weight.requires_grad)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("tie", [by_data, by_a_view])
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_tie_within_init_holds(attach, stage, tie, is_trained):
    def finish(model):
        tie(*model.experts[:2].requires_grad_(is_trained))
        nn.init.normal_(weight(model, 1), std=0.1)
        return model

    # It makes the tie in its own copy, since a copy would not keep one.
    oracle = Oracle(Routed(), lambda own: torch.optim.SGD(finish(own).parameters(), lr=0.1))
    with zerod.zero.Init():
        model = finish(Routed())
    sgd = {"type": "SGD", "params": {"lr": 0.1}}
    engine = attach(model, stage3(stage=stage) | {"optimizer": sgd})
    for step in range(3):
        train(engine, [ROUTE])
        oracle.step([ROUTE])
        for each in (model, oracle.master):
            weight(each, step % 2).data.mul_(0.5)
    assert oracle.error(engine.full_state_dict()) < 1e-4
