"""Refuses a native module that was built for another kind of interpreter, before it is loaded."""

import sys
from importlib.util import find_spec

# A free-threaded CPython finds an abi3 module, and loads it, but lays its objects out differently.
if "t" in sys.abiflags:
    _native = find_spec("latchwork._latchwork")
    if _native and _native.origin and _native.origin.endswith(".abi3.so"):
        raise ImportError(
            "this copy of latchwork is the abi3 build, which a free-threaded CPython cannot load; "
            "install it from source with this interpreter"
        )
