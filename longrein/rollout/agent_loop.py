"""The event loop of one agent that is a function."""

import asyncio
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")


class AgentLoop(asyncio.SelectorEventLoop):
    """Not uvloop's, which Ray would give and which holds several times the open files.

    It keeps its own list of tasks. `asyncio.run` ends by searching those of the whole process, so each episode would
    cost in proportion to how many are open. A task that is built as `asyncio.Task(...)` is not on the list.
    """

    def __init__(self) -> None:
        super().__init__()
        self._own_tasks = WeakSet[asyncio.Task[Any]]()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        self._own_tasks.add(task := super().create_task(coro, **options))
        return task

    def run_and_close(self, main: asyncio.Task[T]) -> T:
        try:
            return self.run_until_complete(main)
        finally:
            try:
                self._cancel_the_rest()
                self.run_until_complete(self.shutdown_asyncgens())
                self.run_until_complete(self.shutdown_default_executor())
            finally:
                self.close()

    def _cancel_the_rest(self) -> None:
        if cancelled := [task for task in self._own_tasks if task.cancel()]:
            self.run_until_complete(asyncio.wait(cancelled))
