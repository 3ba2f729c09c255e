"""Which fedserve made a result, so that results of different code are never mixed unannounced."""

from collections import Counter
from functools import cache
from importlib.metadata import version
from pathlib import Path

import xxhash

import fedserve

FIRST_RELEASE = "0.1.0"
"""Its results do not say what made them."""


@cache
def this_fedserve() -> str:
    """The version and a digest of the source, which holds every default and changes with a pull."""
    digest = xxhash.xxh3_64()
    for package in (Path(fedserve.__file__).parent, Path(__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{version('fedserve')}+{digest.hexdigest()[:8]}"


def mixture(runs_by_maker: Counter[str]) -> str | None:
    """A warning, if several versions of fedserve have a part in a study."""
    if len(makers := +runs_by_maker) < 2:
        return None
    parts = ", ".join(f"{count} by {maker}" for maker, count in sorted(makers.items()))
    return (
        f"This study mixes runs by different versions of fedserve ({parts}), whose defaults and "
        "rules may differ. A new --out folder makes them all again."
    )
