"""The cache backend.

An integer of 64 bits is stored as a counter, so that `incr` is one call. Any other value is `=` and
what the serializer made of it. A cache takes one write at a time, so the keys are spread over several.
"""

import logging
import pickle
import pkgutil
import zlib
from collections.abc import Mapping
from typing import Any

from django.core.cache.backends.base import (
    DEFAULT_TIMEOUT,
    MEMCACHE_MAX_KEY_LENGTH,
    BaseCache,
    InvalidCacheBackendError,
)

import latchwork
from latchwork import aio
from latchwork._memoize import Serializer
from latchwork.contrib._settings import ONE_DAY, Settings
from latchwork.contrib.django._options import read_options, shared_database

_SETTINGS = Settings("LatchworkCache in CACHES", InvalidCacheBackendError)
# Stored data depends on this number, and on the hash in `_locate`.
_SHARDS = 4
_SERIALIZED = b"="
_COUNTERS = range(-(2**63), 2**63)
_LONGEST_TTL = 100 * 365 * ONE_DAY

_Timeout = Any
"""Seconds, None for no end, or `DEFAULT_TIMEOUT`."""


def _find_serializer(given: Any) -> Serializer:
    try:
        found = pkgutil.resolve_name(given) if isinstance(given, str) else given
        serializer: Serializer = found() if isinstance(found, type) else found
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise _SETTINGS.wrong("SERIALIZER", error) from error
    if not (hasattr(serializer, "dumps") and hasattr(serializer, "loads")):
        raise _SETTINGS.wrong("SERIALIZER", f"{given!r} lacks `dumps` or `loads`")
    return serializer


def _report_too_large(key: bytes, error: latchwork.LimitError) -> None:
    logging.getLogger("latchwork").warning("%r is not cached; raise MAX_BYTES in CACHES: %s", key, error)


def _found(key: str, total: int | None) -> int:
    if total is None:
        raise ValueError(f"Key {key!r} not found.")
    return total


class LatchworkCache(BaseCache):
    """A cache in the directory `LOCATION`, which all processes share.

    Values are pickled, so whoever may write that directory can run code in this process.

    OPTIONS: MAX_BYTES, the bound on its size; SERIALIZER, in place of pickle; DURABILITY, which is
    "relaxed" by default; and OPEN, other keywords for `latchwork.open`.
    """

    def __init__(self, location: object, params: Mapping[str, Any]) -> None:
        options = read_options(_SETTINGS, params, MAX_BYTES=64 << 20, SERIALIZER=pickle, DURABILITY="relaxed")
        super().__init__(params)
        self._serializer = _find_serializer(options["SERIALIZER"])
        opened = shared_database(_SETTINGS, location, options, is_unpickled=self._serializer is pickle)
        with _SETTINGS.checking("MAX_BYTES"):
            share = options["MAX_BYTES"] // _SHARDS
            # Opening them sets their bound, which another alias may have changed.
            if opened.shards is None or opened.shards[0] != share:
                shards = [opened.database.cache(f"django/{number}", share) for number in range(_SHARDS)]
                opened.shards = share, shards
        self._shards, self._shared = opened.shards[1], opened.shared

    def validate_key(self, key: str) -> None:
        # Django's own check is slow, and finds nothing in any other key.
        if len(key) > MEMCACHE_MAX_KEY_LENGTH or " " in key or not key.isprintable():
            super().validate_key(key)

    def _locate(self, key: str, version: int | None) -> tuple["latchwork.Cache[bytes]", bytes]:
        name = self.make_and_validate_key(key, version).encode()
        return self._shards[zlib.crc32(name) % _SHARDS], name

    def _alocate(self, key: str, version: int | None) -> tuple[aio.Cache[bytes], bytes]:
        shard, name = self._locate(key, version)
        return aio.Cache(self._shared, shard), name

    def get_backend_timeout(self, timeout: _Timeout = DEFAULT_TIMEOUT) -> float | None:
        if timeout is DEFAULT_TIMEOUT:
            timeout = self.default_timeout
        return None if timeout is None or timeout > _LONGEST_TTL else max(timeout, 0)

    def _encode(self, value: object) -> bytes:
        if type(value) is int and value in _COUNTERS:
            return b"%d" % value
        dumped = self._serializer.dumps(value)
        return _SERIALIZED + (dumped.encode() if isinstance(dumped, str) else dumped)

    def _decode(self, stored: bytes | None, default: object) -> Any:
        if stored is None:
            return default
        return self._serializer.loads(stored[1:]) if stored.startswith(_SERIALIZED) else int(stored)

    def get(self, key: str, default: object = None, version: int | None = None) -> Any:
        shard, name = self._locate(key, version)
        return self._decode(shard.get(name), default)

    async def aget(self, key: str, default: object = None, version: int | None = None) -> Any:
        shard, name = self._alocate(key, version)
        return self._decode(await shard.get(name), default)

    def _store(self, key: str, value: object, timeout: _Timeout, version: int | None) -> bool:
        shard, name = self._locate(key, version)
        try:
            shard.set(name, self._encode(value), self.get_backend_timeout(timeout))
        except latchwork.LimitError as error:
            _report_too_large(name, error)
            shard.delete(name)  # The old value is out of date.
            return False
        return True

    async def _astore(self, key: str, value: object, timeout: _Timeout, version: int | None) -> bool:
        shard, name = self._alocate(key, version)
        try:
            await shard.set(name, self._encode(value), self.get_backend_timeout(timeout))
        except latchwork.LimitError as error:
            _report_too_large(name, error)
            await shard.delete(name)  # The old value is out of date.
            return False
        return True

    def set(
        self, key: str, value: object, timeout: _Timeout = DEFAULT_TIMEOUT, version: int | None = None
    ) -> None:
        self._store(key, value, timeout, version)

    async def aset(
        self, key: str, value: object, timeout: _Timeout = DEFAULT_TIMEOUT, version: int | None = None
    ) -> None:
        await self._astore(key, value, timeout, version)

    def set_many(
        self, data: Mapping[str, object], timeout: _Timeout = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[str]:
        return [key for key in data if not self._store(key, data[key], timeout, version)]

    async def aset_many(
        self, data: Mapping[str, object], timeout: _Timeout = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[str]:
        return [key for key in data if not await self._astore(key, data[key], timeout, version)]

    def add(
        self, key: str, value: object, timeout: _Timeout = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        shard, name = self._locate(key, version)
        try:
            return shard.set_if_absent(name, self._encode(value), self.get_backend_timeout(timeout))
        except latchwork.LimitError as error:
            _report_too_large(name, error)
            return False

    async def aadd(
        self, key: str, value: object, timeout: _Timeout = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        shard, name = self._alocate(key, version)
        try:
            return await shard.set_if_absent(name, self._encode(value), self.get_backend_timeout(timeout))
        except latchwork.LimitError as error:
            _report_too_large(name, error)
            return False

    def incr(self, key: str, delta: int = 1, version: int | None = None) -> int:
        shard, name = self._locate(key, version)
        try:
            return _found(key, shard._add_if_present(name, delta))
        except latchwork.InvalidError as error:
            # That is a ValueError, which here says that the key is missing.
            raise TypeError(f"Key {key!r}: {error}") from error

    async def aincr(self, key: str, delta: int = 1, version: int | None = None) -> int:
        shard, name = self._alocate(key, version)
        try:
            return _found(key, await shard._call(latchwork.Cache._add_if_present, name, delta))
        except latchwork.InvalidError as error:
            # That is a ValueError, which here says that the key is missing.
            raise TypeError(f"Key {key!r}: {error}") from error

    def touch(self, key: str, timeout: _Timeout = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        shard, name = self._locate(key, version)
        return shard.touch(name, self.get_backend_timeout(timeout))

    async def atouch(self, key: str, timeout: _Timeout = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        shard, name = self._alocate(key, version)
        return await shard.touch(name, self.get_backend_timeout(timeout))

    def has_key(self, key: str, version: int | None = None) -> bool:
        shard, name = self._locate(key, version)
        return name in shard

    async def ahas_key(self, key: str, version: int | None = None) -> bool:
        shard, name = self._alocate(key, version)
        return await shard.contains(name)

    def delete(self, key: str, version: int | None = None) -> bool:
        shard, name = self._locate(key, version)
        return shard.delete(name)

    async def adelete(self, key: str, version: int | None = None) -> bool:
        shard, name = self._alocate(key, version)
        return await shard.delete(name)

    def clear(self) -> None:
        for shard in self._shards:
            shard.clear()

    async def aclear(self) -> None:
        for shard in self._shards:
            await aio.Cache(self._shared, shard).clear()
