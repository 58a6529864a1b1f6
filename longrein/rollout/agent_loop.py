"""The event loop of one agent that is a function."""

import asyncio
from typing import Any, TypeVar
from weakref import WeakSet

from typing_extensions import override

T = TypeVar("T")


class AgentLoop(asyncio.SelectorEventLoop):
    """An event loop that is cheap to have thousands of.

    It is asyncio's own kind, because uvloop's, which Ray would give, holds several times the open files.

    It keeps its own list of tasks. `asyncio.run` ends by searching those of the whole process, so each episode would
    cost in proportion to how many are open. A task that is built as `asyncio.Task(...)` is not on the list.
    """

    def __init__(self) -> None:
        super().__init__()
        self._created_tasks = WeakSet[asyncio.Task[Any]]()

    @override
    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self._created_tasks.add(task)
        return task

    def run_and_close(self, main: asyncio.Task[T]) -> T:
        """Run until the task is done, cancel whatever it left behind, and close the loop."""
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
        unfinished = [task for task in self._created_tasks if not task.done()]
        for task in unfinished:
            task.cancel()
        if unfinished:
            self.run_until_complete(asyncio.wait(unfinished))
