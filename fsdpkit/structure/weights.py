"""List a model's weights once each, with every name they go by and what they are used for."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import nn

from fsdpkit.structure.norms import is_norm
from fsdpkit.structure.paths import join

_MATMUL_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.MultiheadAttention,
)
_MATMUL_FORWARDS = {layer.forward for layer in _MATMUL_LAYERS}
# Other names on such a layer, like weight_norm's `weight_g`, feed arithmetic of their own.
_MATMUL_NAMES = {
    "weight",
    "bias",
    "in_proj_weight",
    "in_proj_bias",
    "q_proj_weight",
    "k_proj_weight",
    "v_proj_weight",
}


class Role(IntEnum):
    """What a weight is for. A tied weight takes the highest role of its uses."""

    MATMUL = 0  # autocast rounds it to 16 bits before every use
    EMBEDDING = 1
    OTHER = 2
    RECURRENT = 3
    NORM = 4


@dataclass(frozen=True, eq=False)
class Weight:
    parameter: nn.Parameter
    names: tuple[str, ...]  # the first is the one that named_parameters() gives
    role: Role

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass(frozen=True, eq=False)
class Slot:
    """Where a module keeps a weight or a buffer."""

    path: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return join(self.path, self.attribute)

    def get(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    def put(self, tensor: torch.Tensor) -> None:
        setattr(self.module, self.attribute, tensor)


def find_slots(model: nn.Module) -> dict[torch.Tensor, list[Slot]]:
    """The places of each weight and buffer. A tied one has several."""
    slots: dict[torch.Tensor, list[Slot]] = {}
    for path, module in model.named_modules():
        for listing in (module.named_parameters, module.named_buffers):
            for attribute, tensor in listing(recurse=False, remove_duplicate=False):
                slots.setdefault(tensor, []).append(Slot(path, module, attribute))
    return slots


def find_weights(model: nn.Module) -> list[Weight]:
    """Each parameter once, in the order of `model.parameters()`."""
    names: dict[nn.Parameter, list[str]] = {}
    roles: dict[nn.Parameter, Role] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            names.setdefault(parameter, []).append(join(path, name))
            roles[parameter] = max(roles.get(parameter, Role.MATMUL), _role(module, name))
    return [Weight(parameter, tuple(names[parameter]), roles[parameter]) for parameter in names]


def find_ties(model: nn.Module) -> list[tuple[str, ...]]:
    """The names of each weight that has several."""
    return [weight.names for weight in find_weights(model) if len(weight.names) > 1]


def is_matmul_layer(module: nn.Module) -> bool:
    """Whether its class's forward only hands its weights to operations that autocast runs in 16 bits."""
    # Transformers' Conv1D is a Linear with its weight transposed.
    return type(module).forward in _MATMUL_FORWARDS or type(module).__name__ == "Conv1D"


def _role(module: nn.Module, name: str) -> Role:
    if is_norm(module):
        return Role.NORM
    if isinstance(module, nn.RNNBase):
        return Role.RECURRENT
    if isinstance(module, nn.Embedding) and name == "weight" and module.max_norm is None:
        return Role.EMBEDDING
    return Role.MATMUL if is_matmul_layer(module) and name in _MATMUL_NAMES else Role.OTHER
