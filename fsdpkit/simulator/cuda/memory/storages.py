"""Virtual tensors, and the record that the simulator keeps on each storage.

A virtual tensor is a plain tensor whose storage borrows an address: that of the CPU storage with its values, or,
if it is hollow, that of one untouched mapping which all hollow tensors share.
"""

import contextlib
import itertools
import mmap
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.cuda.devices import HOST
from fsdpkit.simulator.cuda.memory import accounting
from fsdpkit.simulator.outcome import Site
from fsdpkit.simulator.process.failures import Unmodelled

_borrow: Any = torch._C._construct_storage_from_data_pointer
storage_of: Callable[[Tensor], Any] = torch._C.TensorBase.untyped_storage
capacity_of = torch._C.StorageBase.nbytes  # type: ignore[attr-defined]


class Values(IntEnum):
    """Ordered, so that a result is as doubtful as its most doubtful operand."""

    REAL = 0
    GUESSED = 1  # there, but computed from made-up numbers
    HOLLOW = 2


class Record:
    __slots__ = ("allocation", "backing", "gpu", "nbytes", "pinned", "placed", "typed", "values")

    def __init__(self, gpu: int, values: Values, placed: Site | None, typed: Site | None) -> None:
        self.gpu, self.values = gpu, values
        self.placed, self.typed = placed, typed  # the user's lines that chose the device and the dtype
        self.allocation: accounting.Allocation | None = None
        self.backing: Any = None
        self.nbytes: int | None = None  # set if the storage borrows its address; 0 once FSDP has freed it
        self.pinned = False

    def resize(self, nbytes: int) -> None:
        earlier = self.allocation
        self.allocation = accounting.of(self.gpu).allocate(nbytes) if nbytes and self.gpu != HOST else None
        self.nbytes = nbytes
        if earlier:
            accounting.freed.append(earlier)

    def __del__(self, freed: Any = accounting.freed) -> None:
        if self.allocation:
            freed.append(self.allocation)


PLAIN = Record(HOST, Values.REAL, None, None)  # of CPU storages that no operation of ours has made; never changed
UntypedStorage.record = PLAIN  # type: ignore[attr-defined]


def record_of(tensor: Tensor) -> Record:
    """For plain tensors, with torch functions off."""
    try:
        return storage_of(tensor).record  # type: ignore[attr-defined]
    except NotImplementedError:  # a sparse tensor has no storage
        return PLAIN


def own_record(tensor: Tensor) -> Record:
    """A record that may be changed."""
    storage: Any = storage_of(tensor)
    if storage.record is PLAIN:
        storage.record = Record(HOST, Values.REAL, None, None)
    return storage.record


def innermost(tensor: Tensor) -> Tensor:
    """The local tensor of a DTensor or another wrapper."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # not all that pass for a DTensor can be flattened
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def look_up(tensor: Tensor) -> Record:
    """For any tensor, from anywhere."""
    with torch._C.DisableTorchFunction():
        return record_of(innermost(tensor))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run plain CPU code that the simulator neither checks nor counts."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        yield


_SLACK = 2**28
_offsets = itertools.count(0, 64)
_mappings: list[tuple[mmap.mmap, int]] = []  # the last is the largest; tensors may still point into the others


def _nowhere(nbytes: int) -> int:
    """An address at which `nbytes` of zeros can be read, by code that goes round the simulator. It takes no RAM.

    Each call gives another, since libraries take equal addresses for tied weights.
    """
    nbytes += _SLACK
    if not _mappings or len(_mappings[-1][0]) < nbytes:
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_POPULATE") else 0)
        try:
            mapping = mmap.mmap(-1, 1 << (nbytes - 1).bit_length(), mmap.MAP_PRIVATE | no_reserve)
        except (OSError, OverflowError) as error:
            raise Unmodelled(f"This machine gives no address space to a tensor of {nbytes:,} bytes.") from error
        with unobserved():
            _mappings.append((mapping, torch.frombuffer(mapping, dtype=torch.uint8, count=1).data_ptr()))
    return _mappings[-1][1] + next(_offsets) % _SLACK


def borrowed_storage(record: Record, nbytes: int, backing: UntypedStorage | None) -> UntypedStorage:
    record.resize(nbytes)
    record.backing = backing
    address = _nowhere(nbytes) if backing is None else backing.data_ptr()
    storage: Any = _borrow(address, devices.disguise(record.gpu), nbytes)
    storage.record = record
    return storage


class _Seed(Tensor):
    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)  # type: ignore[assignment]


@cache
def _template(gpu: int, dtype: torch.dtype, inference: bool) -> Tensor:
    """An empty tensor on a disguised device, which only a wrapper subclass can be made on."""
    with unobserved(), torch._C._AutoDispatchBelowADInplaceOrView():
        seed = Tensor._make_wrapper_subclass(_Seed, (0,), dtype=dtype, device=devices.disguise(gpu))
        return Tensor._make_subclass(Tensor, seed)


def tensor_on(
    storage: UntypedStorage, gpu: int, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """Call below autograd and the simulator."""
    template = _template(gpu, dtype, torch.is_inference_mode_enabled())
    return template.detach().set_(storage, offset, shape, strides)  # type: ignore[call-overload]


def _like(tensor: Tensor, storage: UntypedStorage, gpu: int) -> Tensor:
    alias = tensor_on(storage, gpu, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[arg-type]
    if tensor.is_conj():
        torch._C._set_conj(alias, True)
    if tensor.is_neg():
        torch._C._set_neg(alias, True)
    return alias


def on_host(tensor: Tensor, record: Record | None = None) -> Tensor:
    """A plain CPU tensor over the same values, for CPU kernels."""
    record = record or record_of(tensor)
    if record.gpu == HOST:
        return tensor
    if record.backing is None:
        nbytes = capacity_of(storage_of(tensor))
        return _like(tensor, _borrow(_nowhere(nbytes), devices.CPU, nbytes), HOST)
    return _like(tensor, record.backing, HOST)


def real_values(tensor: Tensor) -> Tensor | None:
    """A copy of a tensor's values on the host, unless they were made up. From anywhere, and counted nowhere."""
    with unobserved(), torch._C._AutoDispatchBelowADInplaceOrView():
        tensor = innermost(tensor)
        record = record_of(tensor)
        usable = not record.values and record.nbytes != 0 and not tensor.is_meta and tensor.layout == torch.strided
        return on_host(tensor).detach().clone() if usable else None


def adopt(host: Tensor, record: Record) -> Tensor:
    """Put what a CPU kernel made on the record's device."""
    backing: Any = storage_of(host)
    if record.gpu == HOST:
        if backing.record is PLAIN:
            backing.record = record
        return host
    return _like(host, borrowed_storage(record, capacity_of(backing), backing), record.gpu)


def follow_resize(tensor: Tensor, host: Tensor) -> None:
    """A kernel has reshaped the host's side of `tensor`, and perhaps moved its values."""
    earlier, backing = record_of(tensor), storage_of(host)
    storage = storage_of(tensor)
    if capacity_of(backing) > capacity_of(storage):
        record = Record(earlier.gpu, earlier.values, earlier.placed, earlier.typed)
        storage = borrowed_storage(record, capacity_of(backing), None if host.is_meta else backing)
    tensor.set_(storage, host.storage_offset(), host.shape, host.stride())  # type: ignore[call-overload]
