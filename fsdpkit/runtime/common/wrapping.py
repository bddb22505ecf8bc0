"""Replace a method on one module, in a way that follows the module into a copy or a pickle, as no closure would."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any


def around(method: Callable[..., Any], wrapper: Callable[..., Any], *bound: Any) -> Callable[..., Any]:
    """Calls `wrapper(*bound, method, ...)`, and has the signature of `method`, which libraries read."""
    # Not its annotations or attributes, which may not pickle.
    return update_wrapper(partial(wrapper, *bound, method), method, assigned=("__name__", "__doc__"), updated=())
