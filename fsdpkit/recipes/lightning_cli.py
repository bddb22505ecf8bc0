"""A recipe for LightningCLI, which builds its strategy from a class path and arguments."""

from typing import Any

from fsdpkit.integrations.lightning.undecided import UndecidedStrategy, pass_for_a_strategy
from fsdpkit.planner.options import help_text
from fsdpkit.recipes.recipe import Recipe


class RecipeStrategy(UndecidedStrategy):
    __doc__ = f"Train under an fsdpkit recipe.\n\n{help_text(Recipe)}"

    def __init__(self, **options: Any) -> None:
        super().__init__(Recipe(**options), {})


pass_for_a_strategy()  # the class is checked before there is an instance
