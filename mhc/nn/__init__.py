"""The layers."""

from mhc.nn.balancing import BalanceLoss, LossFreeBias, QuantileBias, ZLoss
from mhc.nn.connection import HyperConnection
from mhc.nn.dispatcher import Dispatcher
from mhc.nn.experts import Experts, SwiGLU
from mhc.nn.moe import MoE
from mhc.nn.router import Router
from mhc.nn.selection import GroupLimited, HashTable, Routing, TopK
from mhc.nn.stacks import HyperSequential, SinglePassSequential
from mhc.nn.step import aux_loss, discard_balance, param_groups, set_balance_group, update_balance
from mhc.nn.streams import Connection, ReduceStreams, expand_streams

__all__ = [
    "BalanceLoss",
    "Connection",
    "Dispatcher",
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
    "SinglePassSequential",
    "SwiGLU",
    "TopK",
    "ZLoss",
    "aux_loss",
    "discard_balance",
    "expand_streams",
    "param_groups",
    "set_balance_group",
    "update_balance",
]
