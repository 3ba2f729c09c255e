"""The shim is worth something only if it catches the mistakes that a GPU would punish."""

import re

import numpy as np
import pytest

from tests.cuda.shim.cupy import CUDARuntimeError
from tests.cuda.shim.kernels import run_sanitized

_FRESH = np.random.default_rng(0)
FAULTY = """
__global__ void faulty(float* data, int fault) {
  __shared__ __align__(16) float tile[64];
  const int self = threadIdx.x;
  if (fault == 1 && self < 32) __syncthreads();
  if (fault == 2 && self % 2) __shfl_xor_sync(0xffffffffu, self, 1);
  if (fault == 3) __ldg((const float4*)(data + 1));
  if (fault == 6) data[self + 1] = 0;
  if (fault == 7) data[self] = *(volatile float*)(tile + self + 1);
  start_copy<1>(tile + self, data + self);
  commit_copies();
  if (fault != 4) await_copies<0>();
  if (fault != 5) __syncthreads();
  data[self] = tile[63 - self];
}
"""


def reverse(gpu, fault):
    values = _FRESH.random(64, dtype=np.float32)  # shared memory still holds the last launch's
    data = gpu.asarray(values)
    module = gpu.RawModule(FAULTY, options=(), name_expressions=["faulty"])
    module.get_function("faulty")((1,), (64,), (data, fault))
    return (data.get() == values[::-1]).all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (np.int32(1), "barrier"),
        (np.int32(2), "shuffle"),
        (np.int32(3), "misaligned"),
        (np.int64(0), "size"),
    ],
)
def test_a_fault_is_reported(gpu, fault, message):
    with pytest.raises(CUDARuntimeError, match=message):
        reverse(gpu, fault)


def test_a_missing_wait_or_barrier_spoils_the_result(gpu):
    assert not reverse(gpu, np.int32(4))
    assert reverse(gpu, np.int32(0))
    assert not reverse(gpu, np.int32(5))


@pytest.mark.parametrize("fault", [6, 7], ids=["global memory", "shared memory"])
def test_an_overrun_by_one_value_stops_a_sanitized_process(fault):
    script = f"""
from tests.cuda.shim.cupy import EmulatedCupy
from tests.cuda.test_shim import np, reverse
reverse(EmulatedCupy(), np.int32({fault}))
"""
    done = run_sanitized("-c", script)
    assert done.returncode != 0 and re.search("buffer-overflow|insufficient space", done.stderr)


def test_arrays_mix_neither_with_the_hosts_nor_across_cards(gpu):
    vector = gpu.zeros(3, np.float32)
    with pytest.raises(TypeError):
        np.asarray(vector)
    with pytest.raises(TypeError):
        np.ones(3) + vector
    gpu.cuda.runtime.setDevice(1)
    with pytest.raises(ValueError, match="not the current"):
        vector * 2
