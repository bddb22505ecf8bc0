"""Named preferences. Each function takes the same options, which `help()` lists, and gives a `Recipe`."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from fsdpkit.errors import FsdpkitError, nearest
from fsdpkit.planner.options import help_text
from fsdpkit.planner.preferences import OPTIONS, Family
from fsdpkit.recipes.recipe import Recipe

__all__ = ["Recipe", "auto", "convnet", "transformer"]

Options = ParamSpec("Options")


def _named(family: Family, summary: str, kind: Callable[Options, Recipe]) -> Callable[Options, Recipe]:
    """A function with the options of `kind` as its keywords, for `help()`, editors and type checkers alike."""

    def recipe(**options: Any) -> Recipe:
        for name in options.keys() - OPTIONS.keys():
            raise FsdpkitError(
                f"recipes.{family}() has no option {name!r}. {nearest(name, OPTIONS)} "
                f"The options are {', '.join(OPTIONS)}."
            )
        return Recipe(family=family, **options)

    declared = inspect.signature(kind).parameters
    keywords = [declared[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in OPTIONS]
    vars(recipe)["__signature__"] = inspect.Signature(keywords, return_annotation=Recipe)
    recipe.__name__ = recipe.__qualname__ = family
    recipe.__doc__ = f"{summary}\n\n{help_text(kind)}"
    return recipe  # type: ignore[return-value]


transformer = _named(
    "transformer",
    "For models whose weights dominate: a unit is released after use, and gathered again in backward.",
    Recipe,
)
convnet = _named(
    "convnet", "For models whose activations dominate: more weights stay gathered from forward to backward.", Recipe
)
auto = _named("auto", "`convnet` if most weights are convolution kernels, else `transformer`.", Recipe)
