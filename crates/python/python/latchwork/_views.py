"""Views whose every pass is one snapshot, so that other processes may write meanwhile.

The methods use no global or builtin, since those are gone late in the interpreter's exit.
"""

from collections.abc import ItemsView, Iterator, KeysView, MappingView, ValuesView
from typing import Any

from latchwork._latchwork import Table


class View(MappingView):
    __slots__ = ()
    _mapping: Table[Any, Any]

    def __len__(self) -> int:
        return self._mapping.__len__()


class Keys(View, KeysView[Any]):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return self._mapping.__iter__()

    def __reversed__(self) -> Iterator[Any]:
        return self._mapping.__reversed__()


class Values(View, ValuesView[Any]):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.range())

    def __reversed__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.range(reverse=True))

    def __contains__(self, value: object) -> bool:
        return value in self.__iter__()


class Items(View, ItemsView[Any, Any]):
    __slots__ = ()

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping.range()

    def __reversed__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping.range(reverse=True)
