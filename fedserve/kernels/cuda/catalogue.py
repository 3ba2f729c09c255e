"""The kernels' source text, their launch geometry and the list of every specialisation."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

THREADS = 256
NETWORK_THREADS = 128
MAX_RANGES = 4
"""Rank ranges that one sort serves."""
ROW_BATCH = 4
"""Rows whose loads a streaming thread has in flight."""
SORT_TILE = 11_264
"""Floats in the shared-memory sort's tile: what fits in the 48 KiB that any block may use."""
PAIR_TILE = 4_096

NETWORK_SIZES = (4, 8, 12, 16, 24, 32, 48, 64, 80, 104, 128)
"""An n takes the next size up, so a round with a dropout rarely needs another kernel."""
MAX_WEIGHTED_NETWORK = 104
"""The largest that also takes a weighted sum. With one, the next spills from sm_100 on."""
FEW_PAIRS_SIZES = {4: 4, 8: 4, 10: 3, 12: 2}
"""Likewise for the pairs that one thread can hold, each with the blocks that a multiprocessor
then has registers for."""

OPTIONS = ("--std=c++17",)

_CONSTANTS = {
    "THREADS": THREADS,
    "NETWORK_THREADS": NETWORK_THREADS,
    "MAX_RANGES": MAX_RANGES,
    "MAX_WEIGHTED_NETWORK": MAX_WEIGHTED_NETWORK,
    "ROW_BATCH": ROW_BATCH,
    "SORT_TILE": SORT_TILE,
    "PAIR_TILE": PAIR_TILE,
}


@dataclass(frozen=True)
class Kernel:
    file: str
    name: str
    """A C++ name expression, with template arguments."""

    @property
    def code(self) -> str:
        return _program(self.file)


WEIGHTED_SUM = Kernel("linear.cu", "weighted_sum")
ROW_DOTS = Kernel("linear.cu", "row_sums<false>")
ROW_DISTANCES = Kernel("linear.cu", "row_sums<true>")
SUM_PARTS = Kernel("linear.cu", "sum_parts")
FIRST_NON_FINITE = Kernel("linear.cu", "first_non_finite")
DECODE_BLOCKS = Kernel("codec.cu", "decode_blocks")
TILE_MEANS = Kernel("tile_sort.cu", "tile_means")


def network_size(n: int) -> int | None:
    return next((size for size in NETWORK_SIZES if size >= n), None)


def network_width(size: int) -> int:
    """Columns per thread: wider loads are faster, until too few threads fit. Timed on an H200."""
    return 4 if size <= 16 or size == 32 else 2 if size < 32 else 1


def network_means(size: int) -> Kernel:
    return Kernel("network_sort.cu", f"network_means<{size}, {network_width(size)}>")


def few_pairs_size(n: int) -> int | None:
    return next((size for size in FEW_PAIRS_SIZES if size >= n), None)


def few_pair_sums(distance: bool, size: int) -> Kernel:
    arguments = f"{str(distance).lower()}, {size}, {FEW_PAIRS_SIZES[size]}"
    return Kernel("pairs.cu", f"few_pair_sums<{arguments}>")


def pair_panels(n: int) -> int:
    """Panels of 16 rows that a block of the pairs kernel takes."""
    return 1 if n <= 16 else 2


def pair_sums(real: str, distance: bool, panels: int) -> Kernel:
    return Kernel("pairs.cu", f"pair_sums<{real}, {str(distance).lower()}, {panels}>")


def kernels_up_to(n: int) -> list[Kernel]:
    """Every kernel that a matrix of at most n rows can launch."""
    largest = network_size(n) or NETWORK_SIZES[-1]
    return [
        *(WEIGHTED_SUM, ROW_DOTS, ROW_DISTANCES, SUM_PARTS, FIRST_NON_FINITE, TILE_MEANS),
        DECODE_BLOCKS,
        *(network_means(size) for size in NETWORK_SIZES if size <= largest),
        *(
            few_pair_sums(distance, size)
            for distance in (True, False)
            for size in FEW_PAIRS_SIZES
            if size <= (few_pairs_size(n) or n)
        ),
        *(
            pair_sums(real, distance, panels)
            for real in ("float", "double")
            for distance in (True, False)
            for panels in range(1, pair_panels(n) + 1)
        ),
    ]


@cache
def _program(file: str) -> str:
    here = Path(__file__).parent
    installed = here / "sources"
    folder = installed if installed.is_dir() else here.parents[2] / "csrc" / "cuda"
    parts = [f"#define {name} {value}" for name, value in _CONSTANTS.items()]
    for name in ("ptx.cuh", "common.cuh", file):
        # ASCII only: CuPy writes the source to a file in the locale's encoding.
        parts += [f'#line 1 "{name}"', (folder / name).read_text(encoding="ascii")]
    return "\n".join(parts)
