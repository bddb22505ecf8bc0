"""Remember where the values of a tensor on the meta device are, to read them once it has a place."""

from collections.abc import Callable
from typing import Any

from torch import nn

# Fills tensors in place, sharded or plain, given by the keys that its source knows them by.
Reader = Callable[[dict[str, Any]], None]

# On the module, so that it outlasts a change of dtype, a copy, and wrapping by PEFT or Lightning.
_ATTRIBUTE = "_fsdpkit_reads"


def defer_read(model: nn.Module, name: str, read: Reader, key: str) -> None:
    path, _, attribute = name.rpartition(".")
    vars(model.get_submodule(path)).setdefault(_ATTRIBUTE, {})[attribute] = (read, key)


def awaits_read(module: nn.Module, attribute: str) -> bool:
    return attribute in vars(module).get(_ATTRIBUTE, ())


def take_reads(model: nn.Module) -> Callable[[], None]:
    """Call while the tensors are still on the meta device. The result fills those that have taken their place."""
    reads: list[Any] = [
        (module, attribute, *source)
        for module in model.modules()
        for attribute, source in vars(module).pop(_ATTRIBUTE, {}).items()
        if getattr(getattr(module, attribute, None), "is_meta", False)
    ]

    def carry_out() -> None:
        # One key fills several tensors if a module was copied, so each copy gets a round of its own.
        rounds: dict[Reader, list[dict[str, Any]]] = {}
        for module, attribute, read, key in reads:
            states = rounds.setdefault(read, [])
            if all(key in state for state in states):
                states.append({})
            next(state for state in states if key not in state)[key] = getattr(module, attribute).detach()
        for read, states in rounds.items():
            for state in states:
                read(state)

    return carry_out
