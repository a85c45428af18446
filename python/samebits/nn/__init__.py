"""Modules that call samebits' functions."""

from ._linear import ColumnParallelLinear, Linear, RowParallelLinear
from ._rowwise import LayerNorm, ReLUSquared, RMSNorm

__all__ = [
    "ColumnParallelLinear",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "ReLUSquared",
    "RowParallelLinear",
]
