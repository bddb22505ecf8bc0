"""Tell at next to no cost, before each pass, that the script has not added to the model since the last one."""

import operator
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import nn

from fsdpkit.runtime import torch_private


class Inventory:
    def __init__(self) -> None:
        self._tables: list[dict[str, Any]] = []  # every module's dicts of parameters and of children
        self._members: list[Any] | None = None
        self._frozen: list[torch.Tensor] = []  # that the model does not manage, and need not until they train

    def may_have_changed(self) -> bool:
        members = list(chain.from_iterable(map(dict.values, self._tables)))
        if self._members is None or len(members) != len(self._members):
            return True
        return not all(map(operator.is_, members, self._members)) or any(each.requires_grad for each in self._frozen)

    def take(self, modules: Iterable[nn.Module], manages: Callable[[torch.Tensor], bool]) -> None:
        everything = list(modules)
        seen = set(everything)
        for module in everything:
            children = [each for each in torch_private.child_table(module).values() if each is not None]
            everything += [child for child in children if child not in seen]
            seen.update(children)
        weights = [torch_private.parameter_table(module) for module in everything]
        self._tables = [*weights, *map(torch_private.child_table, everything)]
        self._members = list(chain.from_iterable(map(dict.values, self._tables)))
        others = (each for table in weights for each in dict.values(table) if each is not None and not manages(each))
        self._frozen = [each for each in others if not each.requires_grad]
