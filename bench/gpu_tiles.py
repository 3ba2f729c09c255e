"""`python -m bench.gpu_tiles OUT.json`: a server's rows on the card, in tiles and on the CPUs.

The floor for tiles is one copy of the rows to the card, from pinned memory.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness import WrongResult
from bench.machine import describe_machine
from bench.results import Measurement, Report, Role, Setting
from fedserve.errors import FedserveError
from fedserve.kernels.base import Backend, Row, RowStore, UpdateMatrix
from fedserve.kernels.cuda.host_store import HostRowStore
from fedserve.kernels.devices import choose_backend

SIZES, REPEATS = (10, 100), 5
JOBS: dict[str, Callable[[UpdateMatrix], Any]] = {
    "median": lambda matrix: matrix.backend.to_host(matrix.median()[-4096:]),
    "distances": lambda matrix: matrix.squared_distances,
}


def _filled(store: RowStore, rows: NDArray[np.float32]) -> list[Row]:
    for slot, row in enumerate(rows):
        store.write(slot, 0, row.data)
    return [store.row(slot) for slot in range(len(rows))]


def _timed(work: Callable[..., Any], *arguments: Any) -> tuple[list[float], Any]:
    """After one call that warms up."""
    seconds = []
    for _ in range(REPEATS + 1):
        started = time.perf_counter()
        result = work(*arguments)
        seconds.append(time.perf_counter() - started)
    return seconds[1:], result


def _pinned_copy(card: Backend, rows: NDArray[np.float32]) -> list[float]:
    xp = card.xp
    pinned, target = xp.cuda.alloc_pinned_memory(rows.nbytes), xp.empty(rows.size, np.float32)
    stream = xp.cuda.Stream(non_blocking=True)

    def copy() -> None:
        target.data.copy_from_host_async(pinned.ptr, rows.nbytes, stream)
        stream.synchronize()

    return _timed(copy)[0]


def _answer(case: str, backend: Backend, held: list[Row]) -> Any:
    return JOBS[case](backend.matrix(held))


def measure_tiles(card: Backend, n: int, d: int) -> Iterator[Measurement]:
    cpu, rows = choose_backend("cpu"), np.random.default_rng(n).random((n, d), np.float32)
    on_card = card.row_store(n, d, memory_budget=None, spill_dir=Path())
    places: dict[str, tuple[Role, Backend, list[Row]]] = {
        cpu.describe(): ("variant", cpu, list(rows)),
        "rows on the card": ("variant", card, _filled(on_card, rows)),
        "rows on the host": ("fedserve", card, _filled(HostRowStore(n, d, None, Path()), rows)),
    }
    floor = _pinned_copy(card, rows)
    for case in JOBS:
        setting = Setting(case, n, d, 1, card.name)
        expected = _answer(case, cpu, list(rows))
        yield Measurement(setting, "a pinned copy", "floor", floor)
        for form, (role, backend, held) in places.items():
            seconds, result = _timed(_answer, case, backend, held)
            if not np.allclose(result, expected, rtol=1e-4):
                raise WrongResult(f"{case} with {form} is not the CPU's")
            yield Measurement(setting, form, role, seconds)
    on_card.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_tiles", description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--gigabytes", type=float, default=2.0, help="size of the update matrix")
    given = parser.parse_args()
    card = choose_backend(given.device)
    report = Report("gpu-tiles", describe_machine(card, ()))
    for n in SIZES:
        for each in measure_tiles(card, n, int(given.gigabytes * 1e9 / (4 * n))):
            report.measurements.append(each)
            report.save(given.out)
            print(f"{each.setting.case}, n = {n}: {1000 * each.median:.1f} ms, {each.form}")


if __name__ == "__main__":
    try:
        main()
    except (FedserveError, OSError) as error:
        sys.exit(f"error: {error}")
