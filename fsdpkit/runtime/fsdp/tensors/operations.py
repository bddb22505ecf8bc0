"""Which of torch's functions take which way through a sharded tensor. See Note [Kinds of tensor]."""

from typing import Any

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.operation_names import IN_PLACE_OPERATORS, VIEW_PROPERTIES, names

# These take a shape, a dtype or a device from a tensor, and none of its values: from the first, or from the second.
FILLED_LIKE = names("zeros_like ones_like empty_like full_like")
MODELLED_ON_FIRST = FILLED_LIKE | names(
    "new new_empty new_empty_strided new_zeros new_ones new_full new_tensor rand_like randn_like randint_like"
)
MODELLED_ON_SECOND = names("to type_as view_as expand_as reshape_as resize_as_")

_ARITHMETIC = "add sub mul div truediv pow and or xor"
_OUT_OF_PLACE = names(
    "add sub rsub mul div true_divide neg abs sign sgn sqrt rsqrt reciprocal square pow exp log log1p lerp addcmul "
    "addcdiv clamp clip clamp_min clamp_max maximum minimum nan_to_num masked_fill where round floor ceil tanh sigmoid "
    "relu atan2 isnan isinf isfinite eq ne lt le gt ge logical_and logical_or logical_not bitwise_and bitwise_or "
    "bitwise_not zero fill copy"
)
ELEMENTWISE = (
    _OUT_OF_PLACE
    | FILLED_LIKE
    | IN_PLACE_OPERATORS
    | {f"{name}_" for name in _OUT_OF_PLACE}
    | {f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")}
    | {f"__{name}__" for name in names("neg abs invert eq ne lt le gt ge")}
    | names("clone contiguous to _to_copy cpu cuda pin_memory type float double half bfloat16 long int bool")
)
# These change every list that they are given, and not only the first.
CHANGES_ALL_LISTS = names("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_")
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
ELEMENTWISE_ON_LISTS = {f"_foreach_{name}" for name in ELEMENTWISE} | CHANGES_ALL_LISTS | {UNSCALE}

RESHAPES_IN_PLACE = names("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_")

NORMS = names("norm linalg_norm linalg_vector_norm")
TOTALS = NORMS | names("sum mean max min amax amin any all")

# A weight that was gathered in 16 bits serves these as it is: autocast would round it for the first kind, and the
# others only pick from it or pass it on. Any other operation gets its fp32 values.
MATMULS = names(
    "linear bilinear matmul __matmul__ __rmatmul__ mm bmm addmm addbmm baddbmm einsum grouped_mm "
    "_grouped_mm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "multi_head_attention_forward scaled_dot_product_attention"
)
LOOKUPS = names("embedding index_select __getitem__")
PASSED_ON = VIEW_PROPERTIES | names(
    "detach view view_as reshape flatten unflatten squeeze unsqueeze expand expand_as t transpose permute movedim "
    "select narrow chunk split split_with_sizes unbind __iter__ contiguous half bfloat16 to type_as data_ptr "
    "untyped_storage __repr__"
)


def may_write_to_any(function: Any, name: str) -> bool:
    """Collectives and other libraries' operators change tensors without autograd's counting it."""
    if "::" in name:
        return torch_private.changes_arguments(function)
    return name in CHANGES_ALL_LISTS or (getattr(function, "__module__", None) or "").startswith("torch.distributed")
