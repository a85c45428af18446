"""Modules that call samebits' functions."""

from ._experts import Experts
from ._linear import ColumnParallelLinear, Linear, RowParallelLinear
from ._rowwise import LayerNorm, ReLUSquared, RMSNorm

__all__ = [
    "ColumnParallelLinear",
    "Experts",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "ReLUSquared",
    "RowParallelLinear",
]
