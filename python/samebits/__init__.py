"""Tensor-parallel layers with the same bits on any batch, world size and device."""

from importlib.metadata import version as _version
from pathlib import Path as _Path

__all__ = ["__version__", "cmake_prefix_path"]

__version__: str = _version("samebits")
#: For CMAKE_PREFIX_PATH, so that `find_package(samebits)` finds the C++ library in this package.
cmake_prefix_path: str = str(_Path(__file__).parent)
