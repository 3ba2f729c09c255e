"""The back end that spreads a matrix's columns over the ranks that torchrun has started.

Rank 0 is the server. It tells the others what to do, and they never speak to each other.
"""

import os

ON_LOOPBACK = "loopback"
"""Our rendezvous back end, and the run id by which its ranks know it."""


def is_launched() -> bool:
    """Asks for torchrun's own variable, as other tools set WORLD_SIZE too."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
