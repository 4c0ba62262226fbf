"""The layers."""

from mhc.nn.balancing import BalanceLoss, LossFreeBias, QuantileBias, ZLoss
from mhc.nn.connection import HyperConnection, HyperSequential
from mhc.nn.experts import Experts, SwiGLU
from mhc.nn.moe import MoE
from mhc.nn.router import Router
from mhc.nn.selection import GroupLimited, HashTable, Routing, TopK
from mhc.nn.step import aux_loss, discard_balance, param_groups, update_balance
from mhc.nn.streams import ReduceStreams, expand_streams

__all__ = [
    "BalanceLoss",
    "Experts",
    "GroupLimited",
    "HashTable",
    "HyperConnection",
    "HyperSequential",
    "LossFreeBias",
    "MoE",
    "QuantileBias",
    "ReduceStreams",
    "Router",
    "Routing",
    "SwiGLU",
    "TopK",
    "ZLoss",
    "aux_loss",
    "discard_balance",
    "expand_streams",
    "param_groups",
    "update_balance",
]
