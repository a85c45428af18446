"""Optimizers whose steps have the same bits on any layout and device."""

from ._adamw import AdamW

__all__ = ["AdamW"]
