"""Assigning to `.data` and to `.grad`, which makes a tensor share another's values and copies nothing.

backup = weight.data      # shares the weight's Shard
weight.data = average     # the weight takes the average's Shard, and `backup` keeps the old one
weight.data = backup      # and back
"""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.distributed.agreement import mean_over_ranks
from fsdpkit.runtime.fsdp.tensors.mirrors import mirror
from fsdpkit.runtime.fsdp.tensors.on_wholes import WholeView, link_to, whole_copy
from fsdpkit.runtime.fsdp.tensors.operands import Link, agree, is_each_ranks_own
from fsdpkit.runtime.fsdp.tensors.shard import Shard, Sharded, Whole, meet_before_collective


def shard_of(tensor: Tensor) -> Shard:
    """For a gradient, which `grad += weight` may have turned into a view of all of its shard."""
    return tensor._shard if isinstance(tensor, Sharded) else vars(tensor)["_link"].shard


def assign_data(tensor: Sharded, values: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(values).__name__}")
    old, weight = tensor._shard, tensor._weight
    if _is_all_of(values, old):  # as at the end of `weight.data *= mask`
        return
    is_rounded = weight is not None and weight.in_pass and values.dtype == weight.gathered_dtype != tensor.dtype
    if values.shape != tensor.shape or (weight is not None and values.dtype != tensor.dtype and not is_rounded):
        raise FsdpkitError(
            f"{f'`{weight.name}`' if weight else 'A tensor'} is sharded as {tuple(tensor.shape)}, {tensor.dtype}, and "
            f"cannot take .data of {tuple(values.shape)}, {values.dtype}. Change shapes and dtypes before the recipe "
            "is applied: resize embeddings first, for one."
        )
    whole, shard, has_other_users = None, _shared(values, old), _has_other_users(values)
    if shard is None and is_each_ranks_own(old, plain := _plain(values)):
        shard = Shard(old.local, old.layout)
        shard.keep_own(plain)
    elif shard is None:
        whole = agree(old, plain)
        rows = old.layout.my_rows(whole).to(old.local.device, copy=True)
        if is_rounded:  # what has not changed keeps its digits
            rows = torch.where(rows == old.current().to(rows.dtype), old.local, rows)
        shard = Shard(rows.contiguous(), old.layout)
        if not is_rounded:
            _keep_tied(values, whole, shard, has_other_users)
    shard.is_gradient |= old.is_gradient
    if weight is not None:
        weight.rebind(shard, whole)
        return
    if (shard.local.dtype, shard.local.device) != (tensor.dtype, tensor.device):
        torch_private.exchange_contents(tensor, tensor._beside(shard.local, shard.layout))
    tensor._shard = shard


def as_gradient(weight: Sharded, gradient: Tensor) -> Tensor:
    """What `weight.grad` is to hold. A plain gradient is one rank's, so it is averaged."""
    if not isinstance(gradient, Tensor):
        raise TypeError(f"assigned grad expected to be a Tensor or None but got grad of type {type(gradient).__name__}")
    if gradient.shape != weight.shape or gradient.dtype != weight.dtype:
        raise RuntimeError(
            f"attempting to assign a gradient of {tuple(gradient.shape)}, {gradient.dtype} to a tensor of "
            f"{tuple(weight.shape)}, {weight.dtype}. The gradient and the tensor must have the same size and dtype."
        )
    like, has_other_users = weight._shard, _has_other_users(gradient)
    if (shard := _shared(gradient, like)) is not None and shard.local.device == like.local.device:
        shard.is_gradient = True
        return gradient if isinstance(gradient, Sharded) else _over(weight, shard)
    whole, mesh = _plain(gradient), like.layout.mesh
    if mesh.size() > 1:
        meet_before_collective(f"a gradient of {tuple(weight.shape)}")
        whole = mean_over_ranks(whole, mesh.device_type)
    shard = Shard(like.layout.my_rows(whole).to(like.local.device, copy=True).contiguous(), like.layout, True)
    _keep_tied(gradient, whole, shard, has_other_users)
    return _over(weight, shard)


def for_plain_parameter(values: Tensor) -> Tensor:
    """What a plain parameter gets when `values` are assigned to its `.data`."""
    plain = _plain(values)
    if isinstance(values, Sharded) and values._shard.owners:
        mirror(plain, values._shard)
    return plain


def _over(like: Sharded, shard: Shard) -> Sharded:
    tensor = like._beside(shard.local, shard.layout)
    tensor._shard = shard
    return tensor


def _is_all_of(values: Tensor, shard: Shard) -> bool:
    if isinstance(values, Sharded):
        return values._shard is shard
    link = values._link if isinstance(values, WholeView) else None
    return link is not None and link.shard is shard and values.shape == shard.layout.shape and values.is_contiguous()


def _shared(values: Tensor, like: Shard) -> Shard | None:
    """The Shard of `values`, if they are sharded as `like` is."""
    layout = like.layout
    if type(values) is DTensor and (values.device_mesh, values.placements) == (layout.mesh, layout.placements):
        return Shard(torch_private.share_of(values).detach(), layout)
    if isinstance(values, WholeView) and values._link is not None:
        shard = values._link.shard
    elif isinstance(values, Sharded):
        shard = values._shard
    else:
        return None
    return shard if shard.layout.key == layout.key and _is_all_of(values, shard) else None


def _plain(values: Tensor) -> Tensor:
    with torch.no_grad():
        if type(values) is DTensor:
            return values.full_tensor()
        return whole_copy(values) if isinstance(values, Sharded | WholeView) else values.detach()


def _has_other_users(values: Tensor) -> bool:
    return type(values) is Tensor and values.layout is torch.strided and torch_private.storage_users(values) > 1


def _keep_tied(values: Tensor, agreed: Tensor, shard: Shard, has_other_users: bool) -> None:
    """The script may go on using the plain tensor that it assigned, which on one device is now the same memory."""
    if type(values) is not Tensor or values.requires_grad or values.is_inference() or not values.is_contiguous():
        return
    values.data.copy_(agreed)
    if has_other_users:
        mirror(values, shard)
    link_to(values, Link(shard, whole=Whole(values.data, shard, shard.version)))
