"""Makes a collective an operator, over any transport: for gradients and for the compiler.

It is marked as having an ordered effect. The compiler would otherwise be free to reorder, merge or
drop its calls, and could do so differently on each rank.
"""

from typing import Any

from .._torch_compat import keep_in_order
from ..ops._registration import LIBRARY, python_operator

GROUP = "SymInt group, SymInt world_size"


def define(*arguments: Any) -> Any:
    """The arguments are those of `python_operator`."""
    op = python_operator(*arguments)
    keep_in_order(LIBRARY, op)
    return op
