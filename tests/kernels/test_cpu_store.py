import errno
import os
import sys

import numpy as np
import pytest

from fedserve.errors import DeviceError, NonFiniteRow
from fedserve.kernels.cpu import CpuBackend
from tests.kernels.conformance import assert_same_bits
from tests.kernels.inputs import make_rows
from tests.kernels.processes import run_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def filled_store(backend, rows, budget, folder):
    store = backend.row_store(*rows.shape, memory_budget=budget, spill_dir=folder)
    for slot, row in enumerate(rows):
        data = memoryview(row.tobytes())
        for offset in range(0, len(data), 99_991):
            store.write(slot, offset, data[offset : offset + 99_991])
    return store


@pytest.mark.parametrize(("n", "d"), [(12, 300_007), (140, 20_011), (3, 5)])
@pytest.mark.parametrize("share", [0, 0.25])
def test_spilled_rows_give_the_same_bits(tmp_path, n, d, share):
    backend, rows = CpuBackend(2), make_rows("a row of 1e30", n, d)[::-1].copy()
    store = filled_store(backend, rows, int(share * rows.nbytes), tmp_path)
    assert store.spill is not None
    spilled = backend.matrix([store.row(slot) for slot in range(n)])
    np.testing.assert_array_equal(spilled.rows, rows)
    assert_same_bits(backend, spilled, backend, backend.matrix(rows))
    assert_same_bits(backend, spilled.columns(3, d), backend, backend.matrix(rows[:, 3:]))


def test_a_spilled_row_is_checked_and_reused(tmp_path):
    backend, rows = CpuBackend(), make_rows("normal", 2, 1_100_003)
    rows[1, -20] = np.nan
    store = filled_store(backend, rows, 0, tmp_path)
    assert backend.first_non_finite(store.row(1)) == 1_100_003 - 20
    with pytest.raises(NonFiniteRow, match="row 1"):
        backend.matrix([store.row(0), store.row(1)]).median()
    store.write(1, 0, memoryview(rows[0]))
    np.testing.assert_array_equal(backend.matrix([store.row(0), store.row(1)]).median(), rows[0])


def test_rows_that_fit_the_budget_need_no_disk(tmp_path):
    store = CpuBackend().row_store(4, 100, memory_budget=1600, spill_dir=tmp_path / "unused")
    assert store.spill is None
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize("budget", [None, 0])
def test_a_chunk_cannot_leave_its_row(tmp_path, budget):
    store = CpuBackend().row_store(2, 3, memory_budget=budget, spill_dir=tmp_path)
    for slot, offset in [(0, 9), (0, -1), (2, 0), (-1, 0)]:
        with pytest.raises((ValueError, IndexError)):
            store.write(slot, offset, memoryview(b"\xff" * 4))
    assert not store.row(0).any() and not store.row(1).any()


@on_linux
def test_the_file_is_nameless_reserved_and_goes_with_its_last_view(tmp_path):
    backend, rows = CpuBackend(), make_rows("normal", 3, 50_000)
    store = backend.row_store(3, 50_000, memory_budget=0, spill_dir=tmp_path)
    descriptor = store.spill.descriptor
    assert not list(tmp_path.iterdir())
    assert os.fstat(descriptor).st_blocks * 512 >= rows.nbytes
    store.write(2, 0, memoryview(rows[2]))
    matrix = backend.matrix([store.row(2)])
    store.close()
    np.testing.assert_array_equal(matrix.median(), rows[2])
    del matrix
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(descriptor)


def test_too_little_disk_is_an_error_at_the_start(tmp_path):
    with pytest.raises(DeviceError, match=r"cannot reserve .* MB are free"):
        CpuBackend().row_store(10_000, 2**36, memory_budget=0, spill_dir=tmp_path)


def test_disk_faults_are_device_errors(tmp_path, monkeypatch):
    backend = CpuBackend()
    store = backend.row_store(2, 5000, memory_budget=0, spill_dir=tmp_path)
    os.ftruncate(store.spill.descriptor, 0)
    with pytest.raises(DeviceError, match="cannot read a spilled row"):
        backend.matrix([store.row(0), store.row(1)]).median()

    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "pwrite", fail)
    with pytest.raises(DeviceError, match="Input/output error"):
        store.write(0, 0, memoryview(b"1234"))


MEMORY_PRELUDE = """
import re, numpy as np
from pathlib import Path
from fedserve.kernels.cpu import CpuBackend
from tests.kernels.conformance import PRIMITIVES

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

backend = CpuBackend(2)
"""


@on_linux
def test_memory_is_taken_only_for_rows_in_use(tmp_path):
    rise = run_python(f"""{MEMORY_PRELUDE}
before = peak()
store = backend.row_store(1000, 250_000, memory_budget=None, spill_dir=Path({str(tmp_path)!r}))
store.write(500, 0, memoryview(bytes(1_000_000)))
print(peak() - before)
""")
    assert float(rise) < 10


@on_linux
def test_a_round_four_times_the_budget_stays_near_it(tmp_path):
    rise = run_python(f"""{MEMORY_PRELUDE}
n, d = 200, 2**18
row = np.arange(d, dtype=np.float32)
before = peak()
store = backend.row_store(n, d, memory_budget=50 * 2**20, spill_dir=Path({str(tmp_path)!r}))
for slot in range(n):
    store.write(slot, 0, memoryview(row + slot))
    assert backend.first_non_finite(store.row(slot)) is None
for run in PRIMITIVES.values():
    run(backend, backend.matrix([store.row(slot) for slot in range(n)]))
print(peak() - before)
""")
    assert 45 < float(rise) < 50 + 35


@on_linux
def test_no_primitive_needs_memory_like_the_matrix():
    """The matrix is 500 MB, made of one 4 MB row."""
    rise = run_python(f"""{MEMORY_PRELUDE}
rows = [np.ones(2**20, np.float32)] * 125
before = peak()
for run in PRIMITIVES.values():
    run(backend, backend.matrix(rows))
print(peak() - before)
""")
    assert float(rise) < 45
