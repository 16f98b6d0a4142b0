"""`Cache.memoize`: naming a call, encoding its result, and computing that once."""

import ast
import dataclasses
import datetime
import enum
import functools
import json
import math
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

from latchwork._latchwork import Cache

_P = ParamSpec("_P")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)

# No `str` key begins with this byte, so the program's own keys stay apart from these.
_PREFIX = b"\xff"
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Their `repr` is their whole value. Most programs have no need of the modules, so they are named.
_SELF_EVIDENT = [
    ("decimal", "Decimal"),
    ("fractions", "Fraction"),
    ("pathlib", "PurePath"),
    ("uuid", "UUID"),
]


class Serializer(Protocol):
    """Such as the module `pickle`."""

    def dumps(self, value: Any, /) -> bytes | str: ...  # noqa: ANN401
    def loads(self, data: bytes, /) -> object: ...


class Memoized(Protocol[_P, _R_co]):
    """A function whose results a cache keeps."""

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...

    def forget(self, *args: _P.args, **kwargs: _P.kwargs) -> bool:
        """Remove the result for these arguments, and return whether there was one."""


def _name_of(defined: Callable[..., object]) -> str:
    # A worker that `multiprocessing` has spawned knows its script by another name.
    return f"{defined.__module__.replace('__mp_main__', '__main__')}.{defined.__qualname__}"


def _spell(value: object) -> str:
    """Text that is the same in every process for equal values of one type, and differs for others."""
    kind = type(value)
    if kind in _SCALARS:
        return repr(value)
    if isinstance(value, tuple | list):
        parts = [_spell(item) for item in value]
    elif isinstance(value, dict):
        parts = [f"{_spell(key)}:{_spell(item)}" for key, item in value.items()]
        # The order of a subclass, such as `OrderedDict`, may be part of its value.
        parts = sorted(parts) if kind is dict else parts
    elif isinstance(value, set | frozenset):
        parts = sorted(_spell(item) for item in value)
    elif isinstance(value, enum.Enum):
        parts = [_spell(value.value)]
    elif isinstance(value, datetime.datetime | datetime.time):
        parts = [value.isoformat(), str(value.fold), str(value.tzname())]
    elif dataclasses.is_dataclass(kind):
        parts = [_spell(getattr(value, field.name)) for field in dataclasses.fields(kind)]
    elif isinstance(value, str):
        parts = [str.__repr__(value)]
    elif isinstance(value, datetime.date | datetime.timedelta | bytearray | range) or any(
        isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in _SELF_EVIDENT
    ):
        parts = [repr(value)]
    else:
        raise TypeError(
            f"cannot make a cache key of an argument of type {kind.__name__}; "
            "give `memoize` a `key` function that returns what identifies the call"
        )
    return f"{_name_of(kind)}({','.join(parts)})"


def _is_json(value: object) -> bool:
    """Whether JSON gives `value` back as it is. Raise TypeError unless a literal at least would."""
    if type(value) is float and not math.isfinite(value):
        raise TypeError(f"cannot keep a result that holds {value}; give `memoize` a `serializer`")
    if type(value) is dict:
        found = [_is_json(key) and type(key) is str for key in value]
        return all(found + [_is_json(item) for item in value.values()])
    if type(value) is list or type(value) is tuple or type(value) is set:
        found = [_is_json(item) for item in value]
        return type(value) is list and all(found)
    if type(value) in _SCALARS and type(value) is not complex:
        return type(value) is not bytes
    raise TypeError(
        f"cannot keep a result that holds a {type(value).__name__}; return only Python literals, "
        "or give `memoize` a `serializer`, such as `pickle`"
    )


class _Literals:
    """Keeps what Python can write as a literal, with its types, and runs no code to read it back."""

    @staticmethod
    def dumps(value: object, /) -> bytes:
        if type(value) is bytes:
            return b"b" + value
        return (f"j{json.dumps(value)}" if _is_json(value) else f"l{value!a}").encode()

    @staticmethod
    def loads(data: bytes, /) -> object:
        if data.startswith(b"b"):
            return data[1:]
        parse: Callable[[str], object] = json.loads if data.startswith(b"j") else ast.literal_eval
        return parse(data[1:].decode())


class Calls:
    """How the calls of one function are named, and their results kept."""

    def __init__(
        self,
        function: Callable[..., object],
        name: str | None,
        key: Callable[..., object] | None,
        serializer: Serializer | None,
    ) -> None:
        if name is None and "<lambda>" in getattr(function, "__qualname__", "<lambda>"):
            raise TypeError(f"{function!r} has no name of its own; give `memoize` a `name`")
        self._key = key
        self._codec: Serializer = _Literals if serializer is None else serializer
        self.loads = self._codec.loads
        # So that what one serializer wrote is never handed to another.
        codec_name = getattr(self._codec, "__name__", type(self._codec).__name__)
        self._prefix = _PREFIX + repr((name or _name_of(function), codec_name)).encode()

    def key_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        if self._key is not None:
            return self._prefix + _spell(self._key(*args, **kwargs)).encode()
        parts = [*map(_spell, args), *sorted(f"{word!r}={_spell(it)}" for word, it in kwargs.items())]
        return self._prefix + ",".join(parts).encode()

    def dumps(self, result: object) -> bytes:
        encoded = self._codec.dumps(result)
        return encoded.encode() if isinstance(encoded, str) else encoded


def memoizer(
    cache: "Cache[Any]",
    ttl: float | datetime.timedelta | None,
    name: str | None,
    key: Callable[..., object] | None,
    serializer: Serializer | None,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        calls = Calls(function, name, key, serializer)

        @functools.wraps(function)
        def memoized(*args: _P.args, **kwargs: _P.kwargs) -> Any:  # noqa: ANN401
            call = calls.key_of(args, kwargs)
            if (stored := cache._load(call)) is not None:
                return calls.loads(stored)
            with cache._lock_for(call):
                if (stored := cache._peek(call)) is None:
                    result = function(*args, **kwargs)
                    cache._offer(call, calls.dumps(result), ttl)
                    return result
            return calls.loads(stored)

        vars(memoized)["forget"] = lambda *args, **kwargs: cache.delete(calls.key_of(args, kwargs))
        return memoized

    return decorate
