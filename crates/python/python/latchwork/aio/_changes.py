"""The change feed. No await lies between taking a commit or a change and returning it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from typing import TYPE_CHECKING, Any, overload

import latchwork as blocking
from latchwork.aio._driving import CALLS_BETWEEN_YIELDS, Mirror, Shared, drive

if TYPE_CHECKING:
    from typing_extensions import Self


async def _yield_if_due(shared: Shared) -> None:
    shared.calls += 1
    if not shared.calls % CALLS_BETWEEN_YIELDS:
        await asyncio.sleep(0)


class Commit(Mirror, AsyncIterator[blocking.Change]):
    """As `latchwork.Commit`, for `async for`. After a cancellation, it goes on with the same change."""

    _inner: blocking.Commit

    def __init__(self, shared: Shared, inner: blocking.Commit, feed: blocking.Feed) -> None:
        super().__init__(shared, inner)
        self._feed = feed

    @property
    def position(self) -> str:
        """As `latchwork.Commit.position`."""
        return self._inner.position

    @property
    def time(self) -> float:
        """As `latchwork.Commit.time`."""
        return self._inner.time

    @property
    def is_snapshot(self) -> bool:
        """As `latchwork.Commit.is_snapshot`."""
        return self._inner.is_snapshot

    async def __anext__(self) -> blocking.Change:
        await _yield_if_due(self._shared)
        while not self._inner._is_ready():
            await drive(self._feed._begin_fill())
        if (change := next(self._inner, None)) is None:
            raise StopAsyncIteration
        return change


class Feed(Mirror, AsyncIterator[Commit]):
    """As `latchwork.Feed`, for `async for`. It serves one task at a time, but any may `ack` or `close`."""

    _inner: blocking.Feed
    _is_running = False

    @property
    def start(self) -> str:
        """As `latchwork.Feed.start`."""
        return self._inner.start

    @overload
    async def next(self, timeout: None = None) -> Commit: ...
    @overload
    async def next(self, timeout: float) -> Commit | None: ...
    async def next(self, timeout: float | None = None) -> Commit | None:
        """As `latchwork.Feed.next`. After a cancellation, the next call gives the commit."""
        if self._is_running:
            raise RuntimeError("this feed is in use; give each task its own")
        self._is_running, inner, began = True, self._inner, time.monotonic()
        try:
            await _yield_if_due(self._shared)
            while (commit := inner._take(timeout)) is None:
                has_more, is_idle = await drive(inner._begin_fill())
                left = None if timeout is None else max(0, began + timeout - time.monotonic())
                if not has_more and left == 0:
                    return None
                if is_idle:
                    await drive(inner._begin_wait(), left)
            return Commit(self._shared, commit, inner)
        finally:
            self._is_running = False

    async def __anext__(self) -> Commit:
        return await self.next()

    def ack(self) -> Coroutine[Any, Any, None]:
        """As `latchwork.Feed.ack`, for `await`. If that is cancelled, it may or may not take effect.

        It covers the commits given before this call, even if it runs later as a task.
        """
        return drive(self._inner._begin_ack())

    def close(self) -> None:
        """As `latchwork.Feed.close`."""
        self._inner.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        self.close()
