"""A group as vLLM's and SGLang's layers see one."""

import contextlib

import torch.distributed as dist
from torch import Tensor

from ..distributed._group import GraphCapture, Group
from ..distributed._launch import launched_group


class GroupCoordinator:
    """A group with the methods of vLLM's and SGLang's class of this name. Each calls its
    counterpart in `samebits.Group`.

    It wraps the `samebits.Group` that it is given. Given a process group, or nothing for all ranks,
    it makes one.
    """

    def __init__(self, group: "Group | dist.ProcessGroup | None" = None) -> None:
        self.group = group if isinstance(group, Group) else Group(group)
        self.rank_in_group = self.group.rank
        self.world_size = self.group.world_size
        self.device = self.group.device
        #: The process group, or None for the ranks of `samebits.launch`.
        self.device_group = self.group._process_group

    def graph_capture(self) -> contextlib.AbstractContextManager[GraphCapture]:
        return self.group.graph_capture()

    def all_reduce(self, input_: Tensor) -> Tensor:
        return self.group.all_reduce(input_)

    def reduce_scatter_tensor(self, output: Tensor, input: Tensor) -> Tensor:
        return self.group.reduce_scatter_tensor(output, input)

    def all_gather_into_tensor(self, output: Tensor, input: Tensor) -> Tensor:
        self.group.all_gather(input.reshape(-1), out=output.view(-1))
        return output

    def barrier(self) -> None:
        self.group.barrier()

    def destroy(self) -> None:
        self.group.close()


_tp_group: GroupCoordinator | None = None


def set_tp_group(group: Group | GroupCoordinator | None) -> None:
    """Chooses the process's tensor-parallel group, or with None forgets it."""
    global _tp_group
    _tp_group = GroupCoordinator(group) if isinstance(group, Group) else group


def get_tp_group() -> GroupCoordinator:
    """On a rank of `samebits.launch`, its group. Otherwise the one that was set, or else a new one
    of all ranks."""
    global _tp_group
    if (launched := launched_group()) is not None:
        return GroupCoordinator(launched)
    if _tp_group is None:
        _tp_group = GroupCoordinator()
    return _tp_group


def sp_reduce_scatter(x: Tensor, group: Group | GroupCoordinator | None = None) -> Tensor:
    """This rank's tokens of the sum of x, which is padded with zeros to a multiple of the world."""
    group = get_tp_group() if group is None else group
    return (group if isinstance(group, Group) else group.group).reduce_scatter(x)
