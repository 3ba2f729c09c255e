"""`python -m bench.gpu_tiles OUT.json`: a server's rows on the card, in tiles and on the CPUs.

The floor for tiles is one copy of the rows to the card, from pinned memory.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.gpu_command import errors_on_one_line, parser_of, saving, with_matrix_size
from bench.harness import Device, WrongResult, filled
from bench.machine import describe_machine
from bench.results import Measurement, Report, Role, Setting
from fedserve.kernels.base import Backend, Row, UpdateMatrix
from fedserve.kernels.cuda.host_store import HostRowStore
from fedserve.kernels.devices import choose_backend

SIZES, REPEATS = (10, 100), 5
JOBS: dict[str, Callable[[UpdateMatrix], Any]] = {
    "median": lambda matrix: matrix.backend.to_host(matrix.median()[-4096:]),
    "distances": lambda matrix: matrix.squared_distances,
}


def _timed(backend: Backend, call: Callable[[], Any]) -> tuple[list[float], Any]:
    """And the result of a first call, which warms up. The call itself waits for the card."""
    result = call()
    return [Device(backend).seconds(call) for _ in range(REPEATS)], result


def _pinned_copy(card: Backend, rows: NDArray[np.float32]) -> list[float]:
    xp = card.xp
    pinned, target = xp.cuda.alloc_pinned_memory(rows.nbytes), xp.empty(rows.size, np.float32)
    stream = xp.cuda.Stream(non_blocking=True)

    def copy() -> None:
        target.data.copy_from_host_async(pinned.ptr, rows.nbytes, stream)
        stream.synchronize()

    return _timed(card, copy)[0]


def _answer(case: str, backend: Backend, held: list[Row]) -> Any:
    return JOBS[case](backend.matrix(held))


def measure_tiles(card: Backend, n: int, d: int) -> Iterator[Measurement]:
    cpu, rows = choose_backend("cpu"), np.random.default_rng(n).random((n, d), np.float32)
    on_card = card.row_store(n, d, memory_budget=None, spill_dir=Path())
    places: dict[str, tuple[Role, Backend, list[Row]]] = {
        cpu.describe(): ("variant", cpu, list(rows)),
        "rows on the card": ("variant", card, filled(on_card, rows)),
        "rows on the host": ("fedserve", card, filled(HostRowStore(n, d, None, Path()), rows)),
    }
    floor = _pinned_copy(card, rows)
    for case in JOBS:
        setting = Setting(case, n, d, 1, card.name)
        expected = _answer(case, cpu, list(rows))
        yield Measurement(setting, "a pinned copy", "floor", floor)
        for form, (role, backend, held) in places.items():
            seconds, result = _timed(backend, partial(_answer, case, backend, held))
            if not np.allclose(result, expected, rtol=1e-4):
                raise WrongResult(f"{case} with {form} is not the CPU's")
            yield Measurement(setting, form, role, seconds)
    on_card.close()


@errors_on_one_line()
def main() -> None:
    given = with_matrix_size(parser_of("bench.gpu_tiles", __doc__))
    card = choose_backend(given.device)
    report = Report("gpu-tiles", describe_machine(card, ()))
    for n in SIZES:
        d = int(given.gigabytes * 1e9 / (4 * n))
        for each in saving(measure_tiles(card, n, d), report, given.out):
            print(f"{each.setting.case}, n = {n}: {1000 * each.median:.1f} ms, {each.form}")


if __name__ == "__main__":
    main()
