"""Tell the user what was chosen, once and not from every rank."""

import logging
import sys

from fsdpkit.runtime.distributed.ranks import is_first_rank
from fsdpkit.structure.paths import summarise

_logger = logging.getLogger("fsdpkit")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def announce(message: object) -> None:
    if not is_first_rank():
        return
    if _logger.hasHandlers():
        _logger.info("%s", message)
    elif _logger.isEnabledFor(logging.INFO):  # most scripts never set up logging
        print(message, file=sys.stderr)


def announce_new_weights(names: list[str]) -> None:
    announce(f"fsdpkit: added after the recipe, and so kept whole on every rank: {summarise(names)}.")
