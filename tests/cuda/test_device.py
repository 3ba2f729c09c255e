"""On a real GPU. Needs only NumPy, CuPy, PyTorch and pytest."""

import numpy as np
import pytest
import torch

import fedserve
from fedserve.errors import DeviceError, device_errors
from fedserve.kernels.devices import choose_backend
from fedserve.seeding import seeded
from tests.cuda.checks import CudaConformance
from tests.cuda.device import backend_or_skip
from tests.kernels.conformance import check_all
from tests.kernels.inputs import make_rows

BACKEND = backend_or_skip()


@pytest.fixture
def backend():
    return BACKEND


class TestDevice(CudaConformance):
    pass


def test_both_libraries_report_a_full_card_as_a_gpu_error():
    backend = choose_backend("cuda")
    with pytest.raises(DeviceError, match="Out of memory"), device_errors():
        backend.xp.empty(1 << 40, np.float32)
    with pytest.raises(DeviceError, match="out of memory"), device_errors():
        torch.empty(1 << 40, device="cuda")


def test_auto_chooses_the_card():
    assert choose_backend("auto").name == "cuda:0"


@pytest.mark.parametrize("n", [10, 32])
def test_a_real_models_size(backend, n):
    check_all(backend, make_rows("nearly identical", n, 1_250_858))


def test_columns_past_two_to_the_31(backend):
    d, xp = 2**31 + 260, backend.xp
    xp.get_default_memory_pool().free_all_blocks()
    if xp.cuda.runtime.memGetInfo()[0] < 4 * 4 * d:
        pytest.skip("no CUDA device with 32 GiB free")
    rows = xp.zeros((2, d), np.float32)
    rows[0, -1], rows[1, -1] = 2, 6
    assert backend.matrix(rows).squared_distances[0, 1] == 16
    assert backend.matrix(rows).squared_norms.tolist() == [4, 36]
    assert float(backend.matrix(rows).median()[-1]) == 4
    assert float(backend.matrix(rows).weighted_sum([1, 1])[-1]) == 8
    rows[1, -2] = np.nan
    assert backend.first_non_finite(rows[1]) == d - 2
    del rows
    xp.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_cuda_tensor_comes_back_as_one(dtype):
    rows = torch.randn(7, 1001, device="cuda", dtype=dtype, requires_grad=True)
    result = fedserve.aggregate(rows)
    assert (result.device, result.dtype) == (rows.device, dtype)
    assert torch.equal(result.float(), rows.detach().float().median(0).values)


def test_seeded_dropout_repeats_and_leaves_the_cards_generator_alone():
    def dropped(seed):
        with seeded(seed, "cuda:0"):
            return torch.nn.functional.dropout(torch.ones(4096, device="cuda"), 0.25)

    before = torch.cuda.get_rng_state()
    assert torch.equal(dropped(1), dropped(1)) and not torch.equal(dropped(1), dropped(2))
    assert float(dropped(1).mean()) == pytest.approx(1, abs=0.05)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_work_queued_on_torchs_own_stream_is_waited_for():
    rows = torch.zeros(5, 1 << 20, device="cuda")
    fedserve.aggregate(rows)  # compiles, which would otherwise outlast the queued work
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        rows += 3
        assert bool((fedserve.aggregate(rows) == 3).all())
