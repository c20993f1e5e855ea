"""A restarted Trainer gets back every generator of its data, wherever the data keeps it."""

import gc
import json
import random
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import numpy
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset

from zerod._compat.transformers.randomness import Randomness

CPU = torch.device("cpu")
OF_EXAMPLES = random.Random(0)


@dataclass(slots=True)
class Example:
    ids: list
    generator: object = None

    def augment(self):
        return OF_EXAMPLES.random()


class Source(Dataset):
    """It makes its generator at the first draw."""

    generator = None

    def __len__(self):
        return 1

    def __getitem__(self, _):
        self.generator = self.generator or numpy.random.default_rng(0)
        return self.generator.random()


def rows(count):
    return [{"input_ids": [number, 5, 6], "text": "a"} for number in range(count)]


# Each of these returns a dataset, and a function that draws a number as the dataset would.


def after_many_rows():
    data = SimpleNamespace(rows=rows(100_000), transform=SimpleNamespace(own=random.Random(0)))
    return data, data.transform.own.random


def below_many_short_lists():
    data = [rows(60) for _ in range(60)], [[[[own := random.Random(0)]]]]
    return data, own.random


def in_one_of_many_rows():
    data = rows(5000)
    data[1234]["example"] = Example([], own := torch.Generator().manual_seed(0))
    return data, lambda: torch.rand((), generator=own).item()


def for_each_of_many_keys():
    data = defaultdict(None, {key: random.Random(key) for key in range(100)})
    return data, data[99].random


def in_the_code_of_many_examples():
    OF_EXAMPLES.seed(0)
    data = [Example([number]) for number in range(100_000)]
    return data, data[0].augment


def made_late_by_one_of_many_sources():
    data = ConcatDataset([Source() for _ in range(100)])
    return data, lambda: data[99]


def as_a_default_of_a_static_method():
    class Collator:
        @staticmethod
        def draw(generator=random.Random(0)):  # noqa: B008
            return generator.random()

    return Collator(), Collator.draw


def behind_its_method_and_beside_a_proxy():
    class Proxy:
        def __getattribute__(self, name):
            raise RuntimeError("it is not bound yet")

    data = SimpleNamespace(settings=Proxy(), draw=random.Random(0).random)
    return data, data.draw


def made_late_at_the_end_of_a_linked_list():
    data = last = Source()
    for _ in range(5000):
        data = SimpleNamespace(next=data)
    return data, lambda: last[0]


@pytest.mark.parametrize(
    "make",
    [
        after_many_rows,
        below_many_short_lists,
        in_one_of_many_rows,
        for_each_of_many_keys,
        in_the_code_of_many_examples,
        made_late_by_one_of_many_sources,
        made_late_at_the_end_of_a_linked_list,
        as_a_default_of_a_static_method,
        behind_its_method_and_beside_a_proxy,
    ],
)
def test_a_new_dataset_draws_on_where_the_old_one_was(make):
    data, draw = make()
    randomness = Randomness(CPU, [data])
    draw()
    randomness.search()
    saved = json.dumps(randomness.capture())
    expected = draw()

    data, draw = make()
    Randomness(CPU, [data]).restore(json.loads(saved))
    assert draw() == expected


def test_samples_are_scanned_in_bulk_and_only_once(monkeypatch):
    monkeypatch.setattr(gc, "get_referents", scan := Mock(wraps=gc.get_referents))
    randomness = Randomness(CPU, [rows(100_000)])
    assert 0 < (scans := scan.call_count) < 1000
    assert len(randomness.search()) < 10 and scan.call_count == scans
