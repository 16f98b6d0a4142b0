"""Views whose every pass is one snapshot, so that other processes may write meanwhile."""

from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

from latchwork._latchwork import Table


class Keys(KeysView[Any]):
    __slots__ = ()
    _mapping: Table[Any, Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._mapping)

    def __reversed__(self) -> Iterator[Any]:
        return self._mapping.__reversed__()


class Values(ValuesView[Any]):
    __slots__ = ()
    _mapping: Table[Any, Any]

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.range())

    def __reversed__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.range(reverse=True))

    def __contains__(self, value: object) -> bool:
        return value in iter(self)


class Items(ItemsView[Any, Any]):
    __slots__ = ()
    _mapping: Table[Any, Any]

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping.range()

    def __reversed__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping.range(reverse=True)
