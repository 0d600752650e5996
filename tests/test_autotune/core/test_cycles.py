"""An argument may refer back to itself."""

import dataclasses

import pytest
import torch

from autotune import Space, autotune
from autotune.core.call import Call
from autotune.core.fingerprint import encode
from autotune.core.signature import KeyBuilder, hashable
from tests.support import InOrder


@dataclasses.dataclass(eq=False)
class Node:
    n: int
    other: object = None


@dataclasses.dataclass
class Compared:
    n: int
    other: object = None


@dataclasses.dataclass(frozen=True)
class Frozen:
    n: int
    other: object = None


def own_list(n):
    (items := [n]).append(items)
    return items


def own_dict(n):
    (items := {"n": n}).update(own=items)
    return items


def own_tuple(n):
    (items := (n, []))[1].append(items)
    return items


def pair_of(kind):
    def make(n):
        first = kind(n)
        object.__setattr__(first, "other", kind(0, first))
        return first

    return make


def linked_dicts(n):
    """Each refers to all, so there are 30! paths through them."""
    nodes = [{"n": n + i} for i in range(30)]
    for node in nodes:
        node["peers"] = list(nodes)
    return nodes[0]


def linked_by_sets(n):
    nodes = [Node(n + i) for i in range(15)]
    for node in nodes:
        node.other = set(nodes)
    return nodes[0]


MAKERS = [own_list, own_dict, own_tuple, *map(pair_of, (Node, Compared, Frozen)), linked_dicts, linked_by_sets]


def signature(value):
    return KeyBuilder(["value"], {}, False, lambda name: False).signature(Call((), {}, {"value": value}))


@pytest.mark.parametrize("make", MAKERS)
def test_the_signature_of_an_argument_in_the_key_goes_by_its_content(make):
    first, again, other = make(1), make(1), make(2)
    assert signature(first) == signature(again) != signature(other)
    assert encode(first) == encode(again) != encode(other)
    assert len({hashable(first), hashable(first), hashable(other)}) == 2
    assert Call((first,), {}, {"value": first}).with_own_descriptors().describe()


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("use", ["plain", "key", "where", "factory"])
def test_it_tunes_once_and_is_then_served(make, use):
    space, timer, value, x = Space(BLOCK=[1, 2]), InOrder(), make(1), torch.arange(3.0)
    space = space.where(lambda value: True) if use == "where" else space
    tuned = autotune(space, key=["value"] if use == "key" else None, factory=use == "factory", do_bench=timer)
    if use == "factory":
        factory = tuned(lambda value, BLOCK: lambda x: x * 2)
        kernel = lambda x, value: factory(value)(x)
    else:
        kernel = tuned(lambda x, value, BLOCK: x * 2)
    assert kernel(x, value).tolist() == kernel(x, value).tolist() == [0, 2, 4] and timer.calls == 2


def test_they_reach_a_worker():
    kernel = autotune(Space(BLOCK=[1, 2]), key=["values"], isolate=True, warmup_iters=0, iters=1)
    kernel = kernel(lambda x, values, BLOCK: x * values[0][1][1][0])
    assert kernel(torch.arange(3.0), [make(2) for make in MAKERS]).tolist() == [0, 2, 4]
    assert [trial.status for trial in kernel.report.trials] == ["ok", "ok"]


def test_sharing_without_a_cycle_changes_nothing():
    shared = [1, torch.ones(2)]
    assert signature([shared, {"a": shared}]) == signature([list(shared), {"a": list(shared)}])
    assert hashable([shared, shared]) == hashable([list(shared), list(shared)])
    unkeyed = KeyBuilder(None, {}, False, lambda name: False)
    paths = unkeyed.signature(Call((), {}, {"node": Node(0, [shared, shared])}))
    assert list(paths) == ["node.0.dtype", "node.0.shape", "node.1.dtype", "node.1.shape"]
    assert encode([row := [1, 2], row]) == [[1, 2], [1, 2]]
