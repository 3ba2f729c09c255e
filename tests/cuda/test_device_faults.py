"""A real card that is full, or has failed for good. Run it alone."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests.cuda.device import backend_or_skip

BACKEND = backend_or_skip()

from tests.server.harness import federation  # noqa: E402  (loads gRPC)

GAVE_UP = "this failed on the GPU"
VALUES = 1 << 24  # 64 MiB, which needs 1.75 GiB of working room


@contextmanager
def leaving_free(gigabytes):
    cupy = BACKEND.xp
    cupy.get_default_memory_pool().free_all_blocks()
    held = cupy.cuda.runtime.malloc(cupy.cuda.runtime.memGetInfo()[0] - int(gigabytes * 2**30))
    try:
        yield
    finally:
        cupy.cuda.runtime.free(held)


def median_round(sites, gigabytes):
    def model():
        return {"weight": np.zeros(VALUES, np.float32)}

    with federation(settings={"device": "cuda"}, rule="median"):
        pass  # loads what takes memory outside the pools
    with (
        leaving_free(gigabytes),
        federation(sites, model, settings={"device": "auto"}, rule="median") as f,
    ):
        assert f.play(range(sites)).status == "committed"
        assert (f.server.weights()["weight"] == sites // 2).all()


def test_rows_that_a_full_card_cannot_hold_cross_in_tiles(caplog):
    with caplog.at_level("INFO", "fedserve"):
        median_round(11, 2.1)
    assert "stay on the host" in caplog.text and GAVE_UP not in caplog.text


def test_a_card_without_working_room_is_given_up(caplog):
    median_round(3, 1)
    assert GAVE_UP in caplog.text and "working room" in caplog.text


@pytest.mark.parametrize("rule", ["median", "guard"])
def test_a_run_ends_on_the_cpu_after_an_error_that_lasts(rule):
    command = [sys.executable, "-m", "tests.cuda.lasting_error", rule]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=60
    )
    assert done.stdout.split()[-3:] == ["committed"] * 3, done.stderr[-3000:]
    assert done.stderr.count(GAVE_UP) == 1 and done.returncode == 0, done.stderr[-3000:]
