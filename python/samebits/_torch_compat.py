"""Every private name of PyTorch that samebits uses, so that a new PyTorch breaks one file.

The exceptions are the methods that modules override: `_apply` and `_load_from_state_dict`.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.utils import _pytree

any_requires_grad = torch._C._any_requires_grad
assert_on_device = torch._assert_async
BelowAutograd = torch._C._AutoDispatchBelowAutograd
check_shape = torch._check
is_under_functorch = torch._C._are_functorch_transforms_active
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
register_pytree_node = _pytree.register_pytree_node
tree_leaves = _pytree.tree_leaves

unsafe_view = torch.ops.aten._unsafe_view

all_operator_names = torch._C._dispatch_get_all_op_names
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
has_kernel_or_fallback = torch._C._dispatch_has_computed_kernel_for_dispatch_key
parse_dispatch_key = torch._C._dispatch_key_parse

#: What wrappers for checkpointing and compiling put into a module's name.
WRAPPER_NAMES = re.compile(r"(?<![^.])(_checkpoint_wrapped_module|_orig_mod)\.")

_EVERY_MODULES = frozenset(vars(torch.nn.Module()))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_whole_backward() -> bool:
    """False within `torch.autograd.grad`, and within a `backward` that was given inputs."""
    return bool(torch.autograd._is_checkpoint_valid())


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_below_autograd() -> bool:
    autograd = torch._C.DispatchKey.AutogradFunctionality
    return torch._C._dispatch_tls_is_dispatch_key_excluded(autograd)


def bare_apply(function: type) -> Any:
    """The `apply` of an `autograd.Function`, without the Python that serves `torch.func`."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def bare_call(op: Any) -> Any:
    """What calling the operator comes to, without the Python around it."""
    return op._op


def is_dtensor(x: object) -> bool:
    """Importing the class would take a second."""
    return hasattr(x, "full_tensor")


def version_of(x: Tensor) -> int:
    """It rises when x is changed in place. An inference tensor has none."""
    return 0 if x.is_inference() else x._version


def short_name(op: Any) -> str:
    """Without the namespace and the overload."""
    name: str = op._opname
    return name


def schema_arguments(op: Any) -> Sequence[Any]:
    arguments: Sequence[Any] = op._schema.arguments
    return arguments


def decompose(op: Any, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch's own way to make `op` of other operators."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)


def keep_in_order(library: torch.library.Library, op: Any) -> None:
    """The compiler will not reorder, merge or drop calls of `op`."""
    library._register_effectful_op(op, EffectType.ORDERED)


def call_unobserved(op: Any, *arguments: Any) -> Any:
    """Out of sight of every mode, such as those that fake tensors or trace."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return op(*arguments)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


@contextlib.contextmanager
def without_cudnn_and_onednn() -> Iterator[None]:
    """The public `flags` would also reset their other settings."""
    cudnn, onednn = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(onednn)


def cpu_backend(process_group: Any) -> Any:
    return process_group._get_backend(torch.device("cpu"))


def all_gather_into(backend: Any) -> Any:
    """The method that gathers into one tensor."""
    return backend._allgather_base


def gloo_contexts(backend: Any) -> int:
    return len(backend.options._devices)


def unwrapped(module: Any) -> Any:
    """Without PyTorch's wrappers for checkpointing, offloading and compiling."""
    # These take seconds to import.
    from torch._dynamo import OptimizedModule
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

    if isinstance(module, ActivationWrapper):
        return unwrapped(module._checkpoint_wrapped_module)
    return unwrapped(module._orig_mod) if isinstance(module, OptimizedModule) else module


def has_compiled_part(model: torch.nn.Module) -> bool:
    """By `torch.compile`, or by a module's own `compile`."""
    return any(
        vars(module).get("_compiled_call_impl") or "_orig_mod" in module._modules
        for module in model.modules()
    )


def has_hooks(module: Any) -> bool:
    """Of its own, that see what it is called with or what it gives."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def saved_buffers(module: torch.nn.Module) -> dict[str, Tensor]:
    """Its own that a state dict has."""
    unsaved = module._non_persistent_buffers_set
    return {name: x for name, x in module.named_buffers("", False) if name not in unsaved}


def has_global_forward_hooks() -> bool:
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def replace_state(module: torch.nn.Module, **parameters: torch.nn.Parameter | None) -> None:
    """Leaves it these parameters and no buffers, in new dictionaries."""
    vars(module).update(_parameters=parameters, _buffers={})


def parameter_store(module: torch.nn.Module) -> type:
    """The class of what holds its parameters, which a package that offloads them may replace."""
    return type(module._parameters)


def become(module: torch.nn.Module, model: torch.nn.Module) -> None:
    """Gives `module` the class, settings and buffers of `model`. It keeps its own parameters and
    children, and the hooks and attributes that a user has put on it."""
    module.__class__ = type(model)
    vars(module).update({k: v for k, v in vars(model).items() if k not in _EVERY_MODULES})
    module._buffers.update(model._buffers)
