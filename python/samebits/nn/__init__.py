"""Modules that call samebits' functions."""

from ._linear import ColumnParallelLinear, Linear, RowParallelLinear
from ._rowwise import ReLUSquared, RMSNorm

__all__ = ["ColumnParallelLinear", "Linear", "RMSNorm", "ReLUSquared", "RowParallelLinear"]
