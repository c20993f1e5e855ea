"""The small tools that every package uses."""

import pickle
import time

import torch

from zerod._base.allocation import Allocator
from zerod._base.grouping import cut
from zerod._base.waiting import poll
from zerod._hook import Hook


def test_a_group_ends_with_the_item_that_fills_it():
    assert cut([1, 2, 9, 3, 1], lambda size: size, 3) == [[1, 2], [9], [3], [1]]
    assert cut([], len, 3) == []


def test_memory_is_reused_only_once_no_tensor_has_it():
    allocator, kind = Allocator(1 << 30), ((256, 256), torch.float32, torch.device("cpu"))
    first = allocator.empty(*kind).fill_(1)
    address, view = first.data_ptr(), first.t()[3]
    del first
    second = allocator.empty(*kind).fill_(2)
    assert second.data_ptr() != address and view.eq(1).all()
    del view
    assert allocator.empty(*kind).eq(1).all()
    allocator.trim(0)
    assert not allocator.empty(*kind).any()


def test_a_wait_ends_when_it_is_ready_or_at_its_deadline():
    answers = [True, False, False]
    assert poll(answers.pop, time.monotonic() + 60, "the third answer") and not answers
    assert not poll(lambda: False, time.monotonic(), "nothing")


def test_a_hook_in_a_model_that_the_last_release_pickled_still_loads():
    assert isinstance(pickle.loads(b"czerod._hook\nHook\n(tR."), Hook)
