"""The task queue huey, on latchwork.

huey = LatchworkHuey("app", path="/var/lib/app/state")
"""

from latchwork.contrib.huey._huey import LatchworkHuey
from latchwork.contrib.huey._storage import LatchworkStorage

__all__ = ["LatchworkHuey", "LatchworkStorage"]
