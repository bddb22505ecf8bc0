"""What a tensor and its storage say about their device, and the methods that go round the dispatcher."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.cuda.devices import HOST
from fsdpkit.simulator.cuda.memory import storages
from fsdpkit.simulator.cuda.memory.storages import Record, Values, look_up, unobserved
from fsdpkit.simulator.cuda.ops import shapes
from fsdpkit.simulator.cuda.ops.calls import clue_about
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import Unmodelled, refusal
from fsdpkit.simulator.process.link import SIMULATION
from fsdpkit.simulator.process.patching import around, replace
from fsdpkit.simulator.process.sites import user_site

_Base: Any = torch._C.TensorBase
_StorageBase: Any = torch._C.StorageBase  # type: ignore[attr-defined]
_true_device = _Base.device.__get__
_NOT_OVERRIDDEN = (Tensor, nn.Parameter)


def _device(tensor: Tensor) -> torch.device:
    if type(tensor) in _NOT_OVERRIDDEN:
        with torch._C.DisableTorchFunction():
            return devices.outward(_true_device(tensor))
    return devices.outward(_true_device(tensor))


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if "device" in kwargs:
        kwargs["device"] = devices.inward(kwargs["device"])
    elif args:
        args = (devices.inward(args[0]), *args[1:])
    return _Base.to(tensor, *args, **kwargs)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    if devices.gpu_of(target := devices.inward("cuda" if device is None else device)) == HOST:
        raise RuntimeError("Invalid device, must be cuda device")
    return _Base.to(tensor, target, non_blocking=non_blocking, **kwargs)


def _type(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = _Base.type(tensor)  # a mode may have called us again
        return name.replace("torch.", "torch.cuda.") if tensor.is_cuda and ".cuda." not in name else name
    if isinstance(dtype, torch.dtype):
        return _Base.type(tensor, dtype, *args, **kwargs)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    device = "cpu" if ".cuda." not in name else tensor.device if tensor.is_cuda else "cuda"
    return tensor.to(device, torch._utils._import_dotted_name(name).dtype)


def _new(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not tensor.is_cuda:
        return _Base.new(tensor, *args, **kwargs)
    device = kwargs.pop("device", tensor.device)
    if args and isinstance(args[0], (torch.TypedStorage, UntypedStorage)):
        return tensor.new_empty(0).set_(args[0])
    return _Base.new(tensor, *args, **kwargs).to(device)


def _new_tensor(tensor: Tensor, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
    requires_grad = kwargs.pop("requires_grad", False)
    device = tensor.device if device is None else device
    made = _Base.new_tensor(tensor, data, dtype=dtype, device=devices.inward(device), **kwargs)
    return made.to(device).requires_grad_(requires_grad)


def _refuse_gpu(tensor: Tensor, error: Exception) -> Exception:
    with unobserved():
        return refusal(error, Cause.DEVICE, [clue_about("self", storages.innermost(tensor), Cause.DEVICE)])


def _numpy(tensor: Tensor, *, force: bool = False) -> Any:
    """torch/csrc/utils/tensor_numpy.cpp."""
    if tensor.is_cuda and not force:
        message = f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() to copy it first."
        raise _refuse_gpu(tensor, TypeError(message))
    if look_up(tensor).values:
        shapes.note_guess("an array's values")
    return _Base.numpy(tensor.cpu() if force else tensor, force=force)


def _tolist(tensor: Tensor) -> Any:
    if look_up(tensor).values:
        shapes.note_guess("a list of values")
    return _Base.tolist(tensor)


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    """aten/src/ATen/native/Memory.cpp."""
    if tensor.is_cuda:
        raise _refuse_gpu(tensor, RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned"))
    torch.cuda.init()
    if not tensor.is_pinned():
        tensor = tensor.clone()
        with unobserved():
            storages.own_record(storages.innermost(tensor)).pinned = True
    return tensor


def _install_tensor() -> None:
    replace(
        Tensor,
        device=property(_device),
        is_cuda=property(lambda tensor: _device(tensor).type == "cuda"),
        is_cpu=property(lambda tensor: _device(tensor).type == "cpu"),
        get_device=lambda tensor: tensor.device.index if tensor.is_cuda else -1,
        to=_to,
        cuda=_cuda,
        type=_type,
        new=_new,
        new_tensor=_new_tensor,
        numpy=_numpy,
        tolist=_tolist,
        pin_memory=_pin_memory,
        is_pinned=lambda tensor, device=None: look_up(tensor).pinned,
        record_stream=lambda tensor, stream: None,
    )
    nn.parameter.UninitializedTensorMixin._allowed_methods += [_to, _cuda]  # type: ignore[attr-defined]
    replace(torch, get_device=Tensor.get_device)
    make_wrapper: Any = Tensor._make_wrapper_subclass

    def make_wrapper_subclass(*args: Any, **kwargs: Any) -> Tensor:
        args = tuple(devices.inward(value) if isinstance(value, torch.device) else value for value in args)
        return make_wrapper(*args, **kwargs | {name: devices.inward(kwargs[name]) for name in {"device"} & set(kwargs)})

    replace(Tensor, _make_wrapper_subclass=staticmethod(make_wrapper_subclass))

    @around(Tensor, "__dlpack__")
    def export_memory(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_cuda:
            raise Unmodelled("A virtual GPU's memory cannot be handed to another library.")
        return original(tensor, *args, **kwargs)

    @around(torch._tensor_str, "_tensor_str")
    def print_values(original: Any, tensor: Tensor, indent: int) -> str:
        """Printing turns all modes off."""
        if look_up(tensor).values:
            shapes.note_guess("the values that are printed")
        with unobserved(), torch._C._AutoDispatchBelowADInplaceOrView():
            return original(storages.on_host(tensor), indent)

    @around(torch._C, "_group_tensors_by_device_and_dtype")
    def group_tensors(original: Any, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return {(devices.outward(device), dtype): group for (device, dtype), group in original(*args, **kwargs).items()}


def _new_storage(cls: type[UntypedStorage], *args: Any, device: Any = None, **kwargs: Any) -> UntypedStorage:
    gpu = HOST if device is None else devices.gpu_of(devices.inward(device))
    nbytes = args[0] if args else 0
    is_huge = isinstance(nbytes, int) and nbytes > shapes.MOST_REAL_BYTES and str(device) != "meta"
    if SIMULATION.shapes_only and is_huge:
        return storages.borrowed_storage(Record(gpu, Values.HOLLOW, user_site(), None), nbytes, None)
    if gpu == HOST:
        return _StorageBase.__new__(cls, *args, **kwargs, **({} if device is None else {"device": device}))
    backing = _StorageBase.__new__(cls, *args, **kwargs)
    return storages.borrowed_storage(Record(gpu, Values.REAL, user_site(), None), backing.nbytes(), backing)


def _nbytes(storage: Any) -> int:
    return storages.capacity_of(storage) if storage.record.nbytes is None else storage.record.nbytes


def _resize(storage: Any, nbytes: int) -> Any:
    """FSDP frees a storage and takes it back. A borrowed one keeps its address, and only its counted size changes."""
    if storage.record.nbytes is None:
        return _StorageBase.resize_(storage, nbytes)
    if nbytes > storages.capacity_of(storage):
        raise Unmodelled("A storage on a virtual GPU cannot grow beyond the size that it was made with.")
    if nbytes != storage.record.nbytes:
        storage.record.resize(nbytes)
    return storage


def _pin_storage(storage: Any, device: Any = None) -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).pin_memory().untyped_storage()


def _install_storage() -> None:
    replace(
        UntypedStorage,
        __new__=_new_storage,
        device=property(lambda storage: devices.outward(_StorageBase.device.__get__(storage))),
        nbytes=_nbytes,
        size=_nbytes,
        resize_=_resize,
        is_pinned=lambda storage, device=None: storage.record.pinned,
        pin_memory=_pin_storage,
    )


class _LegacyType(type):
    """torch.cuda.FloatTensor and its kind."""

    on_cpu: Any

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        return cls.on_cpu(*(value.cpu() if isinstance(value, Tensor) else value for value in args)).cuda(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype == cls.on_cpu.dtype


def _install_legacy_types() -> None:
    for name in [name for name in vars(torch.cuda) if name.endswith("Tensor") and name != "Tensor"]:
        on_cpu = getattr(torch, name)
        members = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "is_cuda": True, "__module__": "torch.cuda"}
        setattr(torch.cuda, name, _LegacyType(name, (), members))

    @around(torch, "set_default_tensor_type")
    def set_default_tensor_type(original: Any, kind: Any) -> None:
        kind = torch._utils._import_dotted_name(kind) if isinstance(kind, str) else kind
        original(getattr(kind, "on_cpu", kind))
        torch.set_default_device("cuda" if isinstance(kind, _LegacyType) else None)


def install() -> None:
    _install_tensor()
    _install_storage()
    _install_legacy_types()
