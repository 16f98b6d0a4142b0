"""Where the library's events go."""

import sys


def log(level: int, text: str) -> None:
    # Nobody listens in a program that has not imported it.
    get_logger = getattr(sys.modules.get("logging"), "getLogger", None)
    if get_logger and (logger := get_logger("latchwork")).hasHandlers():
        logger.log(level, "%s", text)
