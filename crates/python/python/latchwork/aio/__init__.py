"""The same interface for asyncio. Its calls never block the loop, and any may be cancelled.

async with latchwork.aio.open("app.db") as db:
    await db.set("greeting", "hello")
    job = await db.queue("mail").claim()
"""

from latchwork.aio._changes import Commit, Feed
from latchwork.aio._database import Database, open
from latchwork.aio._entries import Entries, Watcher
from latchwork.aio._structures import Cache, Job, Lock, Queue
from latchwork.aio._tables import Scope, Snapshot, Table, Transaction

__all__ = [
    "Cache",
    "Commit",
    "Database",
    "Entries",
    "Feed",
    "Job",
    "Lock",
    "Queue",
    "Scope",
    "Snapshot",
    "Table",
    "Transaction",
    "Watcher",
    "open",
]
