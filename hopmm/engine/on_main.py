from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from mmengine.dist import broadcast_object_list, is_main_process

from hopmm.errors import UserError

_Result = TypeVar('_Result')


def on_main_process(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls `function` on rank 0 only. Every rank gets its result, or raises its `UserError`."""
    outcome: list[Any] = [None]
    if is_main_process():
        try:
            outcome[0] = function(*arguments)
        except UserError as error:
            outcome[0] = error
    broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


@contextmanager
def held_by_main_process(*locks: AbstractContextManager[None]) -> Iterator[None]:
    """Holds the locks on rank 0 for the whole job. If one is taken, every rank raises."""
    with ExitStack() as held:
        for lock in locks:
            on_main_process(held.enter_context, lock)
        yield
