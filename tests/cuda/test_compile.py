"""Every kernel and specialisation, through NVIDIA's own compiler."""

import re

import pytest

from fedserve.kernels.cuda.catalogue import (
    NETWORK_SIZES,
    SORT_TILE,
    THREADS,
    kernels_up_to,
    network_means,
    pair_sums,
)
from tests.cuda.nvrtc import compile_kernel


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", kernels_up_to(SORT_TILE), ids=lambda kernel: kernel.name)
def test_a_kernel_compiles_and_keeps_its_values_in_registers(kernel, architecture):
    usage = compile_kernel(kernel, architecture)
    assert (usage.spilled_bytes, usage.stack_bytes) == (0, 0)
    assert usage.shared_bytes <= 48 << 10
    assert not re.search(r"tf32|\bw?mma\b", usage.ptx)
    if kernel.name.startswith("pair_sums<float"):
        assert 2 * THREADS * usage.registers <= 65_536, "two blocks must share a multiprocessor"
    elif not kernel.name.startswith("few_pair_sums"):  # faint pairs are redone in float64
        assert not re.search(r"(min|max|cvt)[.a-z]*\.ftz", usage.ptx), "subnormals must survive"


@pytest.mark.parametrize(
    "architecture",
    ["sm_120", *(pytest.param(each, marks=pytest.mark.heavy) for each in ("sm_75", "sm_100"))],
)
@pytest.mark.parametrize("size", NETWORK_SIZES[-2:])
def test_the_largest_networks_stay_in_registers_on_other_cards_too(size, architecture):
    usage = compile_kernel(network_means(size), architecture)
    assert (usage.spilled_bytes, usage.stack_bytes) == (0, 0)


def test_a_card_without_asynchronous_copies_gets_plain_ones():
    kernel = pair_sums("float", True, 2)
    assert "cp.async" in compile_kernel(kernel, "sm_80").ptx
    assert "cp.async" not in compile_kernel(kernel, "sm_75").ptx
