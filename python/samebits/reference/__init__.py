"""The arithmetic of samebits as an executable specification: slow, small and exact.

Every kernel is tested against these functions, bit for bit. They take and return CPU tensors, call
none of samebits' kernels, and need NumPy. `chain` reproduces outputs recorded from a Hopper GPU's
tensor cores.
"""

from . import (
    _attention,
    _experts,
    _fp8,
    _linear_attention,
    _numbers,
    _products,
    _rows,
    _sampling,
    _training,
)
from ._attention import *  # noqa: F403
from ._experts import *  # noqa: F403
from ._fp8 import *  # noqa: F403
from ._linear_attention import *  # noqa: F403
from ._numbers import *  # noqa: F403
from ._products import *  # noqa: F403
from ._rows import *  # noqa: F403
from ._sampling import *  # noqa: F403
from ._training import *  # noqa: F403

__all__ = []
__all__ += _attention.__all__
__all__ += _experts.__all__
__all__ += _fp8.__all__
__all__ += _linear_attention.__all__
__all__ += _numbers.__all__
__all__ += _products.__all__
__all__ += _rows.__all__
__all__ += _sampling.__all__
__all__ += _training.__all__
