"""Residual forms whose state is more than one tensor of one shape."""

import torch
from torch import nn

import mhc
from mhc.models import ResidualForm


class Remembering(mhc.nn.Connection):
    """Reads a softmax-weighted sum of all outputs so far, and adds its own to them."""

    def __init__(self, branch, dim):
        super().__init__(branch)
        self.query = nn.Linear(dim, 1, bias=False)

    def read(self, outputs):
        return (self.query(outputs).softmax(-2) * outputs).sum(-2)

    def forward(self, outputs, context=None):
        if self.branch is None:
            return self.read(outputs)
        return torch.cat([outputs, self.branch(self.read(outputs), context)[..., None, :]], -2)


class Undeclared(ResidualForm):
    """Its state grows with depth, and it does not say so."""

    def __init__(self, dim):
        self.dim = dim

    def connect(self, branch, index):
        return Remembering(branch, self.dim)

    def expand(self, x):
        return x[..., None, :]

    def reducer(self):
        return Remembering(None, self.dim)


class Growing(Undeclared):
    def carried(self, x, index):
        return self.expand(x).expand(-1, -1, index + 1, -1)
