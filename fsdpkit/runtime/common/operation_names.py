"""Tell torch's functions apart by name, for the tensor subclasses that both layouts have."""

from functools import cache
from typing import Any

from fsdpkit.runtime import torch_private


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These do not touch a tensor's values, and nor does any property that is not a view.
_QUESTIONS = names(
    "size dim ndimension numel nelement element_size stride storage_offset dim_order is_contiguous is_floating_point "
    "is_complex is_signed is_conj is_neg is_inference is_same_size has_names get_device result_type requires_grad_ "
    "retain_grad register_hook register_post_accumulate_grad_hook detach_ _is_view _is_zerotensor __len__ __dir__ "
    "_has_compatible_shallow_copy_type"
)
VIEW_PROPERTIES = names("data T mT H mH real imag")
IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__" for name in names("add sub mul div truediv floordiv mod pow and or xor lshift rshift")
)


@cache
def name_of(function: Any) -> str | None:
    """The same for a function, its method and its operator under `torch.ops.aten`. None for a question."""
    if operator := torch_private.operator_name(function):
        return operator.removeprefix("aten::")
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(function.__self__, "__name__", "")
        return attribute if attribute in VIEW_PROPERTIES and name == "__get__" else None
    return None if name in _QUESTIONS else name


def writes_to_first(name: str) -> bool:
    return name in IN_PLACE_OPERATORS or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
