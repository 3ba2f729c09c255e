"""Makes code that draws from the global random generators repeatable, and disturbs no other code.

Python, NumPy and torch each have one generator for the whole process. In a process of fedserve's
own, one thread at a time borrows them. Any other thread is given private generators instead, which
yield the same numbers, so nobody waits and a host program's generators are never touched.
"""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from fedserve.seeding.private import has_private_generators, private_generators

_borrower = threading.RLock()
_process_is_ours = False


def claim_process() -> None:
    """Says that no host program shares this process, so that its generators may be borrowed."""
    global _process_is_ours
    _process_is_ours = True


@contextmanager
def seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """Within the block, this thread's random numbers depend on `seed` alone."""
    with ExitStack() as stack:
        if _process_is_ours and not has_private_generators() and _borrower.acquire(blocking=False):
            stack.callback(_borrower.release)
            _borrow(seed, device, stack)
        else:
            stack.enter_context(private_generators(seed))
        yield


def _borrow(seed: int, device: str, restore: ExitStack) -> None:
    restore.callback(random.setstate, random.getstate())
    restore.callback(np.random.set_state, np.random.get_state())
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):  # a NumPy task never pays for importing it
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if device != "cpu":
            restore.enter_context(torch.random.fork_rng([torch.device(device)]))
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
