"""The small tools that every package uses."""

import pickle
import time

from zerod._base.grouping import cut
from zerod._base.waiting import poll
from zerod._hook import Hook


def test_a_group_ends_with_the_item_that_fills_it():
    assert cut([1, 2, 9, 3, 1], lambda size: size, 3) == [[1, 2], [9], [3], [1]]
    assert cut([], len, 3) == []


def test_a_wait_ends_when_it_is_ready_or_at_its_deadline():
    answers = [True, False, False]
    assert poll(answers.pop, time.monotonic() + 60, "the third answer") and not answers
    assert not poll(lambda: False, time.monotonic(), "nothing")


def test_a_hook_in_a_model_that_the_last_release_pickled_still_loads():
    assert isinstance(pickle.loads(b"czerod._hook\nHook\n(tR."), Hook)
