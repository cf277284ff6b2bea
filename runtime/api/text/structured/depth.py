"""llguidance follows references and brackets by recursion, and a stack that overflows ends the whole process.

So a grammar has a limited number of parts, and is compiled on a stack that holds them even if each is inside the last.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

MAX_PARTS = 4096
_STACK_BYTES = MAX_PARTS * 2**15  # Only the pages that are reached take memory.
_stack_size_lock = threading.Lock()  # The stack size of new threads is a setting of the whole process.

Result = TypeVar("Result")


def parts_in(pattern: str) -> int:
    """Counts the lines, opening brackets and repeats of a regex or a grammar. Many repeats in a row compile slowly."""
    return sum(map(pattern.count, "\n\r([{?*+"))


def check_parts(parts: int) -> None:
    if parts > MAX_PARTS:
        raise ValueError(f"the constraint has {parts:,} parts (schemas, rules and repeats); the limit is {MAX_PARTS:,}")


def on_a_deep_stack(work: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
