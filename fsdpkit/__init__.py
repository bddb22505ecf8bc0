"""Train an unchanged PyTorch model that does not fit one GPU, by changing one line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fsdpkit.errors import FsdpkitError

if TYPE_CHECKING:
    from fsdpkit import recipes
    from fsdpkit.planner.interface import make_plan
    from fsdpkit.runtime.checkpoint.export import export
    from fsdpkit.runtime.checkpoint.training_state import load, save, save_async
    from fsdpkit.runtime.description import describe
    from fsdpkit.runtime.fsdp.state_dicts import full_state_dict
    from fsdpkit.runtime.parallel_model import computing

__all__ = [
    "FsdpkitError",
    "computing",
    "describe",
    "export",
    "full_state_dict",
    "load",
    "make_plan",
    "recipes",
    "save",
    "save_async",
]

# Imported on first use, so that `import fsdpkit` does not import torch.
_HOMES = {
    "computing": "fsdpkit.runtime.parallel_model",
    "describe": "fsdpkit.runtime.description",
    "export": "fsdpkit.runtime.checkpoint.export",
    "full_state_dict": "fsdpkit.runtime.fsdp.state_dicts",
    "load": "fsdpkit.runtime.checkpoint.training_state",
    "make_plan": "fsdpkit.planner.interface",
    "save": "fsdpkit.runtime.checkpoint.training_state",
    "save_async": "fsdpkit.runtime.checkpoint.training_state",
}


def __getattr__(name: str) -> Any:
    if name == "recipes":
        return import_module("fsdpkit.recipes")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'fsdpkit' has no attribute {name!r}")
