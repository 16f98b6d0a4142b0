"""Driving the library's futures in gevent's hub, so that other greenlets run during a wait."""

import os
import time
from typing import Any
from weakref import WeakKeyDictionary

from gevent.event import Event
from gevent.hub import Hub, get_hub

from latchwork._latchwork import _Bell, _Future

_READABLE = 1


class _Sleepers:
    """The greenlets of one hub that wait for futures."""

    def __init__(self, hub: Hub) -> None:
        self.bell = _Bell()
        self.events: dict[int, Event] = {}
        self.watcher = hub.loop.io(self.bell.fileno(), _READABLE)

    def wake(self) -> None:
        for woken in self.bell.take():
            if event := self.events.get(woken):
                event.set()


_OF_HUBS: WeakKeyDictionary[Hub, _Sleepers] = WeakKeyDictionary()


def _start_anew() -> None:
    """A forked child goes on with its parent's hub, and must leave its parent's bell alone."""
    for sleepers in _OF_HUBS.values():
        sleepers.watcher.stop()
        for event in sleepers.events.values():
            event.set()
    _OF_HUBS.clear()


os.register_at_fork(after_in_child=_start_anew)


def drive(future: _Future, timeout: float | None) -> Any:  # noqa: ANN401
    hub, event = get_hub(), Event()
    sleepers = _OF_HUBS.get(hub) or _OF_HUBS.setdefault(hub, _Sleepers(hub))
    deadline = None if timeout is None else time.monotonic() + timeout
    try:
        if not sleepers.events:
            sleepers.watcher.start(sleepers.wake)
        sleepers.events[id(future)] = event
        while (outcome := future.poll(sleepers.bell)) is future:
            if not event.wait(None if deadline is None else max(0, deadline - time.monotonic())):
                future.expire()
                deadline = None
            event.clear()
        return outcome
    finally:
        future.close()
        sleepers.events.pop(id(future), None)
        if not sleepers.events:
            sleepers.watcher.stop()
