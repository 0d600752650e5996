"""An argument may refer back to itself."""

import dataclasses

import pytest
import torch

from autotune.core.call import Call
from autotune.core.fingerprint import encode
from autotune.core.signature import KeyBuilder, hashable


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


def test_sharing_without_a_cycle_changes_nothing():
    shared = [1, torch.ones(2)]
    assert signature([shared, {"a": shared}]) == signature([list(shared), {"a": list(shared)}])
    assert hashable([shared, shared]) == hashable([list(shared), list(shared)])
    assert encode([row := [1, 2], row]) == [[1, 2], [1, 2]]
