"""Connections for tests: one as ops and as a formula, and a list of layers with random weights."""

from torch import nn

import mhc
from mhc.backends.interface import Mixing
from mhc.ops.streams.read_write import linked_read, linked_write
from tests import reference


def connection(x, weight, bias, scale, kind="mhc"):
    h, state = linked_read(x, weight, bias, scale, Mixing(kind))
    return linked_write(state, h.sin())


def connection_formula(x, weight, bias, scale, kind="mhc"):
    h, post, res = reference.read(x, weight, bias, scale, kind=kind)
    return reference.write(x, h.sin(), post, res)


def connections(count=7, dim=16, make=mhc.HyperConnection, **options):
    layers = [make(dim, nn.Linear(dim, dim), layer_index=i, **options) for i in range(count)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=layer.weight.shape[1] ** -0.5)
        nn.init.normal_(layer.bias)
        nn.init.constant_(layer.scale, 0.7)
    return layers
