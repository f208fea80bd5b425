"""A replayed traversal of f's captured values equals a new one, whatever has changed."""

import functools
import gc
import math
import random
import types
import weakref
from collections import defaultdict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from pnode._rhs.captures.replay import ReplayedValues, collect_captures
from pnode._rhs.captures.values import CapturedValues

Pair = namedtuple("Pair", ["first", "second"])


class Slotted:
    __slots__ = ("gain", "offset")


class Field(nn.Module):
    exponent = 2

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
        self.scale = 0.0
        self.context = torch.ones(2)
        self.other = torch.ones(2)
        self.extra = None
        self.options = {"pair": (1, torch.ones(1)), "items": [1.0]}
        self.settings = types.SimpleNamespace(rate=1.0, kind="a")
        self.slotted = Slotted()
        self.slotted.gain = 1.0
        self.activation = functools.partial(torch.softmax, dim=-1)

    def forward(self, t, y):
        terms = self.scale, self.context, self.other, self.extra, self.options, self.exponent
        terms += self.settings.rate, self.slotted.gain, self.slotted.offset, math.pi
        terms += (pytest.approx,)
        return self.activation(self.net(y)), terms, late_global  # noqa: F821


def describe_captures(captures):
    return (
        [(id(x.container), x.key, id(x.value), x.path) for x in captures.bindings],
        {path: id(tensor) for path, tensor in captures.tensors.items()},
        list(map(id, captures.generators)),
        list(captures.rng_adapters),
        captures.visited_ids,
        captures.is_truncated,
        sorted(length for _, length in captures.container_lengths.values()),
    )


def assert_equals_traversal(root):
    captures = collect_captures(root)
    assert describe_captures(captures) == describe_captures(CapturedValues(root))
    return captures


def collect_until_replayed(root):
    for _ in range(64):
        captures = collect_captures(root)
        if isinstance(captures, ReplayedValues):
            return captures
    raise AssertionError("No traversal was replayed.")


CHANGES = {
    "number": lambda f, patch: setattr(f, "scale", 2.0),
    "sign of zero": lambda f, patch: setattr(f, "scale", -0.0),
    "type of number": lambda f, patch: setattr(f, "scale", 0),
    "None to tensor": lambda f, patch: setattr(f, "extra", torch.ones(1)),
    "alias": lambda f, patch: setattr(f, "other", f.context),
    "shared storage": lambda f, patch: setattr(f, "other", f.context[:]),
    "shape": lambda f, patch: setattr(f, "other", torch.ones(1)),
    "strides": lambda f, patch: setattr(f, "other", torch.ones(4)[::2]),
    "dtype": lambda f, patch: f.net.half(),
    "requires_grad": lambda f, patch: f.net[0].bias.requires_grad_(requires_grad=False),
    "tensor attribute": lambda f, patch: setattr(f.context, "scale", torch.ones(1)),
    "tensor hook": lambda f, patch: f.net[0].bias.register_hook(print),
    "training": lambda f, patch: f.net[1].eval(),
    "layer": lambda f, patch: f.net.__setitem__(1, nn.ReLU()),
    "added layer": lambda f, patch: f.net.append(nn.Tanh()),
    "layer attribute": lambda f, patch: setattr(f.net[1], "forward", torch.sin),
    "buffer": lambda f, patch: f.net[1].register_buffer("mean", torch.ones(1)),
    "module hook": lambda f, patch: f.net[1].register_forward_hook(print),
    "list item": lambda f, patch: f.options["items"].append(2.0),
    "long list": lambda f, patch: f.options["items"].extend([2.0] * 300),
    "dict key": lambda f, patch: f.options.update(renamed=f.options.pop("items")),
    "named tuple": lambda f, patch: f.options.update(pair=Pair(2, torch.ones(1))),
    "namespace": lambda f, patch: setattr(f.settings, "rate", 2.0),
    "unreferenced field": lambda f, patch: setattr(f.settings, "kind", "b"),
    "member of a package": lambda f, patch: patch.setattr(pytest, "approx", torch.sin),
    "slot": lambda f, patch: setattr(f.slotted, "offset", torch.ones(1)),
    "partial": lambda f, patch: f.activation.keywords.update(dim=0),
    "built-in function": lambda f, patch: setattr(f, "activation", functools.partial(torch.sin)),
    "class attribute": lambda f, patch: patch.setattr(Field, "exponent", 3),
    "method": lambda f, patch: patch.setattr(Field, "forward", lambda self, t, y: y),
    "global": lambda f, patch: patch.setitem(globals(), "late_global", torch.ones(1)),
    "library constant": lambda f, patch: patch.setattr(math, "pi", 3.0),
    "array": lambda f, patch: setattr(f, "extra", np.ones(1)),
    "generators": lambda f, patch: setattr(
        f, "extra", (torch.Generator(), random.Random(), random)
    ),
    "defaultdict": lambda f, patch: setattr(f, "options", defaultdict(int, other=torch.ones(1))),
    "weak reference": lambda f, patch: setattr(f, "extra", weakref.ref(f.context)),
    "bound method": lambda f, patch: setattr(f, "extra", torch.ones(1).mul),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_change_updates_captures_and_fingerprint(change, monkeypatch):
    f = Field()
    fingerprint = collect_until_replayed(f).compute_fingerprint()
    assert fingerprint is not None
    change(f, monkeypatch)
    for _ in range(2):
        assert assert_equals_traversal(f).compute_fingerprint() != fingerprint


def test_new_closure_over_new_model_has_the_same_fingerprint():
    def make_closure(model):
        return lambda t, y: model(t, y)

    expected = collect_until_replayed(make_closure(Field())).compute_fingerprint()
    assert expected is not None
    assert assert_equals_traversal(make_closure(Field())).compute_fingerprint() == expected


def test_fingerprint_omits_ignored_path():
    f = Field()
    ignored_paths = frozenset({"f.scale"})
    expected = collect_until_replayed(f).compute_fingerprint(ignored_paths)
    f.scale = 5.0
    assert collect_captures(f).compute_fingerprint(ignored_paths) == expected


def test_plan_and_fingerprint_keep_no_model_alive():
    f = Field()
    fingerprint = collect_until_replayed(f).compute_fingerprint()
    references = [weakref.ref(x) for x in (f, f.net, f.context, f.net[0].weight)]
    gc.disable()
    try:
        del f
        assert fingerprint is not None
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()
