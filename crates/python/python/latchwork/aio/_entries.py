"""Iterators and watchers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from latchwork import ClosedError
from latchwork._latchwork import _Future
from latchwork.aio._driving import CALLS_BETWEEN_YIELDS, Mirror, drive

_T = TypeVar("_T")
_END = object()


class Closable(Mirror):
    """Stands for an object whose `close` never waits."""

    _is_closed = False

    async def _open(self) -> Any:
        inner = None if self._is_closed else await super()._open()
        if self._is_closed:
            self.close()
            raise ClosedError(f"this {type(self).__name__} is closed; begin a new one")
        return inner

    def close(self) -> None:
        """End it. A later call, or a wait that is under way, raises ClosedError."""
        self._is_closed = True
        if self._inner is not None:
            self._inner.close()


class Entries(Closable, AsyncIterator[_T]):
    """For `async for`: a table's entries as of one moment. It serves one task at a time."""

    _step: _Future | None = None
    """One that a cancellation has left under way, and whose entry comes next."""
    _is_running = False
    _pick: Callable[[Any], Any] | None = None

    async def __anext__(self) -> _T:
        if self._is_running:
            raise RuntimeError("this iterator is in use; give each task its own")
        self._is_running, shared = True, self._shared
        try:
            shared.calls += 1
            if not shared.calls % CALLS_BETWEEN_YIELDS:
                await asyncio.sleep(0)
            inner = await self._open() if self._inner is None else self._inner
            entry: Any = self._step or shared.attempt(next, inner, _END)
            if type(entry) is _Future:
                self._step = entry
                entry = await drive(entry, keep=True)
            self._step = None
        except Exception:
            self._step = None
            raise
        finally:
            self._is_running = False
        if entry is _END:
            raise StopAsyncIteration
        picked: _T = self._pick(entry) if self._pick else entry
        return picked


class Watcher(Closable):
    """Waits until a table changes. Made by `Table.watch`; each task needs its own."""

    async def wait(self, timeout: float | None = None) -> bool:
        """As `latchwork.Watcher.wait`. After a cancellation, the next wait still sees the change."""
        if self._inner is None:
            # It begins only now, so the caller must look again.
            await self._open()
            return True
        has_changed: bool = await drive((await self._open())._begin_wait(timeout), timeout)
        return has_changed
