"""The model families. Each file here defines a `FAMILY`, and is found without being listed."""

import importlib
import pkgutil

from .._description import Family

_found: list[Family] = [
    importlib.import_module(f".{module.name}", __name__).FAMILY
    for module in pkgutil.iter_modules(__path__)
]

#: By their `model_type`.
FAMILIES = {family.model_type: family for family in _found}
