"""The shapes of what `check`, `consumers`, `locks` and each `stat` return."""

from typing import TypedDict


class SnapshotHolder(TypedDict):
    """A process that holds a snapshot, and how much has been logged since it was taken."""

    pid: int
    log_bytes_behind: int


class Waits(TypedDict):
    """How often, and for how long in all, clients have slept on one group of latches."""

    name: str
    waits: int
    seconds: float


class Blocked(TypedDict):
    """A client that is asleep now, and the process that it waits for, where there is just one."""

    pid: int
    group: str
    holder: int | None


class Stats(TypedDict):
    """Sizes and activity. Counters cover all processes, since the first of them opened the database."""

    data_bytes: int
    log_bytes: int
    pages: int
    free_pages: int
    log_since_checkpoint: int
    cache_size: int
    cache_used: int
    cache_hits: int
    cache_misses: int
    commits: int
    conflicts: int
    syncs: int
    resets: int
    checkpoints: int
    max_clients: int
    huge_pages: bool
    processes: list[int]
    region: str | None
    oldest_snapshot: SnapshotHolder | None
    waits: list[Waits]
    blocked: list[Blocked]


class CheckReport(TypedDict):
    """The pages, of 8 KiB, and the keys in all tables of a sound database."""

    pages: int
    free_pages: int
    entries: int


class CacheStats(TypedDict):
    """A cache's size and bound. Its counts cover all processes, since the first opened the database."""

    entries: int
    bytes: int
    max_bytes: int
    hits: int
    misses: int
    evictions: int


class QueueStats(TypedDict):
    """A queue's jobs by where they stand, and the seconds since the oldest that is ready became so."""

    ready: int
    delayed: int
    claimed: int
    failed: int
    oldest: float | None


class ConsumerStats(TypedDict):
    """A named consumer of changes, and the position that it has acknowledged.

    `lag` is the age in seconds of the oldest commit that it has yet to acknowledge, and `behind_bytes` how
    much has been logged since that.
    """

    name: str
    position: str
    lag: float
    behind_bytes: int
    max_bytes: int
    has_fallen_behind: bool


class LockStats(TypedDict):
    """A lock that is held, the ids of its holders' processes, and how many wait for it."""

    name: str
    limit: int
    holders: list[int]
    waiters: int
