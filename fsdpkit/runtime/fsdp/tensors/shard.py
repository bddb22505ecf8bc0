"""One rank's part of a sharded tensor, and how it lies in the whole. See Note [Kinds of tensor]."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor import Shard as ByRows

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.stepping import STEP
from fsdpkit.runtime.distributed.agreement import as_bytes
from fsdpkit.runtime.distributed.barrier import wait_for_all_ranks


@dataclass(eq=False)
class Ranks:
    """Those that hold one model. The last dimension of the mesh shares out one copy."""

    mesh: DeviceMesh
    # Set once `autograd.grad` has given the script a gradient of its own rank's batch. From then on, plain values
    # that the script writes to the model may differ between ranks for that reason, and their mean is the right one.
    have_own_gradients: bool = False


class Layout:
    """Cut by rows as FSDP2 cuts, so that the last ranks may have fewer or none, or else whole on every rank."""

    def __init__(self, ranks: Ranks, shape: torch.Size, is_sharded: bool, is_own: bool = False) -> None:
        """`is_own` is for a script's tensor that has come to hold other values on each rank."""
        self.is_own = is_own
        mesh = ranks.mesh
        self.ranks, self.mesh, self.shape = ranks, mesh, shape
        # Equal where shards line up. A scalar fits any.
        self.key = (id(mesh), shape, is_sharded, is_own) if shape else None
        self.parts = mesh.size(-1) if is_sharded else 1
        self.has_copies = mesh.size() > self.parts
        self.placements: tuple[Placement, ...] = (
            *[Replicate()] * (mesh.ndim - 1),
            ByRows(0) if is_sharded else Replicate(),
        )
        self._rows_each = -(-shape[0] // self.parts) if is_sharded else 0
        self._start = self._rows_each * mesh.get_local_rank(mesh.ndim - 1)
        self.parts_with_rows = -(-shape[0] // self._rows_each) if is_sharded else 1
        self._specs: dict[torch.dtype, Any] = {}

    def my_rows(self, whole: Tensor) -> Tensor:
        return whole if self.parts == 1 else whole[self._start : self._start + self._rows_each]

    def gather(self, local: Tensor) -> Tensor:
        """A collective, unless every rank has it whole. The result is no view, and counts its own writes."""
        if self.parts == 1:
            return local.data
        if len(local) < self._rows_each:
            local = torch.cat([local, local.new_zeros(self._rows_each - len(local), *self.shape[1:])])
        return self.gather_each(local).flatten(0, 1)[: self.shape[0]].data

    def gather_each(self, tensor: Tensor) -> Tensor:
        """A collective. The `tensor` of each rank of one copy, stacked, on the device of the process group."""
        ours = tensor.to(self.mesh.device_type).contiguous()
        stacked = ours.new_empty(self.parts, *ours.shape)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in newer versions
        gather(as_bytes(stacked), as_bytes(ours), group=self.mesh.get_group(self.mesh.ndim - 1))
        return stacked

    def spec(self, dtype: torch.dtype) -> Any:
        if dtype not in self._specs:
            whole = torch.empty(self.shape, dtype=dtype, device="meta")
            like = DTensor.from_local(whole, self.mesh, self.placements, shape=self.shape, stride=whole.stride())
            self._specs[dtype] = torch_private.spec_of(like)
        return self._specs[dtype]


@dataclass(eq=False)
class Whole:
    """All the values of a shard, as they were at one version of it."""

    values: Tensor
    shard: "Shard"
    version: int
    is_lent: bool = False  # whether these are a pass's unsharded parameters, whose storage FSDP frees
    is_exact: bool = True  # False if they were rounded to 16 bits
    with_gradient: dict[int, Tensor] = field(default_factory=dict)  # by the id of the tensor that receives it


class Owner(Protocol):
    """A weight of a live model: `fsdp/weights.py`. A shard has several if weights share their storage."""

    name: str
    parameter: Any
    lookup_dtype: torch.dtype

    @property
    def in_pass(self) -> bool: ...
    @property
    def computing(self) -> bool: ...
    def borrow(self, exact: bool, writes: bool, needed_in_backward: bool) -> Whole | None: ...
    def keep_for_backward(self, result: Any) -> None: ...
    def attach(self, values: Tensor) -> Tensor: ...
    def before_write(self) -> None: ...
    def after_write(self, whole: Tensor | None) -> None: ...


class Shard:
    """What a plain tensor's storage is: `detach()` and `.data` share it, and assigning `.data` exchanges it."""

    __slots__ = ("__weakref__", "after_change", "before_use", "is_gradient", "layout", "local", "owners", "version")

    def __init__(self, local: Tensor, layout: Layout, is_gradient: bool = False) -> None:
        self.local, self.layout, self.is_gradient = local, layout, is_gradient
        # Counts writes. Torch's own counter would not do: `to_local()` lets a script advance it on one rank alone.
        self.version = 0
        self.owners: tuple[ref[Any], ...] = ()
        self.before_use: Callable[[], None] | None = None  # completes the values, if a part of them lies elsewhere
        self.after_change: Callable[[], None] | None = None  # a collective that passes them on: see `mirrors.py`

    def current(self) -> Tensor:
        if self.before_use is not None:
            self.before_use()
        return self.local

    def live_owners(self) -> list[Owner]:
        return [owner for reference in self.owners if (owner := reference()) is not None]

    def begin_write(self) -> None:
        self.version += 1
        if self.owners and STEP.optimizer is None:  # around a step, this is done once for the whole model
            for owner in self.live_owners():
                owner.before_write()

    def end_write(self, whole: Tensor | None = None) -> None:
        if self.after_change is not None and STEP.optimizer is None:
            self.after_change()
        if self.owners and STEP.optimizer is None:
            for owner in self.live_owners():
                owner.after_write(whole)

    def write(self, whole: Tensor) -> None:
        """Take this rank's rows of `whole`."""
        self.begin_write()
        self.local.data.copy_(self.layout.my_rows(whole.detach()))
        self.end_write(whole)

    def keep_own(self, whole: Tensor) -> None:
        """Take all of `whole`, whatever the other ranks have."""
        self.local = whole.detach().to(self.local.device)
        self.layout = Layout(self.layout.ranks, self.layout.shape, is_sharded=False, is_own=True)
        self.version += 1

    def write_rounded(self, whole: Tensor) -> None:
        """The same for 16-bit values that came from this shard. Those that have not changed keep their digits."""
        rows = self.layout.my_rows(whole.detach()).to(self.local.device)
        self.begin_write()
        self.local.data.copy_(torch.where(rows == self.local.to(rows.dtype), self.local, rows))
        self.end_write(whole)

    def as_dtensor(self) -> DTensor:
        """A stock DTensor over the same memory, outside autograd."""
        local = self.current()
        return torch_private.dtensor_over(local, self.layout.spec(local.dtype))


class Sharded(Tensor):
    """What the operations know of a ShardedTensor, which adds the methods."""

    _shard: Shard
    _owner: "ref[Any] | None" = None  # set if this very tensor is a model's weight

    @property
    def _weight(self) -> Any:
        return self._owner and self._owner()

    @classmethod
    def over(cls, shard: Shard) -> Any:
        tensor = torch_private.wrapper_tensor(cls, shard.layout.shape, shard.local)
        tensor._shard = shard
        return tensor

    @staticmethod
    def _beside(local: Tensor, layout: Layout) -> "Sharded":
        """A new ShardedTensor."""
        raise NotImplementedError


def meet_before_collective(what: str) -> None:
    """All ranks step and run backward together. Elsewhere a script may be on one rank alone."""
    if STEP.optimizer is None and not torch_private.in_backward():
        wait_for_all_ranks("use a sharded tensor", what)
