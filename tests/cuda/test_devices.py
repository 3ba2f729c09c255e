"""Choosing a back end, and what `fedserve doctor` says about it."""

import json
import logging
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement
from typer.testing import CliRunner

from fedserve.cli import build_app
from fedserve.errors import ConfigError, DeviceError
from fedserve.kernels.cuda import load_cupy
from fedserve.kernels.cuda.matrix import CudaMatrix
from fedserve.kernels.devices import choose_backend


@pytest.fixture
def working_gpu(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return gpu


def without_cupy(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


def with_an_old_driver(gpu, monkeypatch):
    def fail():
        raise gpu.cuda.runtime.CUDARuntimeError("cudaErrorInsufficientDriver\nand more")

    gpu.cuda.runtime.getDeviceCount = fail


def without_nvrtc(gpu, monkeypatch):
    def fail(**_):
        raise RuntimeError("CuPy failed to load libnvrtc.so.13")

    gpu.RawModule = fail


def with_a_home_that_cannot_be_written(gpu, monkeypatch):
    def find_spec(name, *_):
        if name == "cupy":
            raise OSError(30, "Read-only file system", "/home/fedserve/.cupy")

    monkeypatch.delitem(sys.modules, "cupy")
    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), *sys.meta_path])


def with_headers_of_another_release(gpu, monkeypatch):
    def fail(_):
        raise gpu.cuda.compiler.CompileException("cuda_fp8.h: incomplete type is not allowed")

    gpu.abs = fail


def with_wrong_sums(gpu, monkeypatch):
    right = CudaMatrix._gram
    monkeypatch.setattr(CudaMatrix, "_gram", lambda matrix: right(matrix) * 1.001)


def with_a_crash(gpu, monkeypatch):
    gpu.fail_at = "pair_sums"


def with_a_cpu_only_torch(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


FAULTS = {
    without_cupy: r"CuPy is not installed; pip install .*cuda13",
    with_an_old_driver: r"InsufficientDriver.*check the driver",
    without_nvrtc: r"failed its self-check .*libnvrtc.*pip install",
    with_a_home_that_cannot_be_written: r"Read-only file system.*\.cupy.*set CUPY_CACHE_DIR",
    with_headers_of_another_release: r"cannot run CuPy's own kernels .*cuda_fp8.*pip install",
    with_wrong_sums: r"Gram matrix came out wrong; update the driver",
    with_a_crash: r"illegal memory access.*check the driver",
    with_a_cpu_only_torch: r"install a CUDA build of torch",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_unusable_gpu_is_an_error_unless_auto(working_gpu, monkeypatch, caplog, fault):
    fault(working_gpu, monkeypatch)
    with pytest.raises(DeviceError, match=FAULTS[fault]) as raised:
        choose_backend("cuda:0")
    assert "\n" not in str(raised.value) and 'device = "cpu"' in str(raised.value)
    with caplog.at_level(logging.INFO, "fedserve"):
        assert choose_backend("auto").name == "cpu"
    assert "no GPU is usable" in caplog.text


@pytest.mark.parametrize(("device", "name"), [("auto", "cuda:0"), (" CUDA:1 ", "cuda:1")])
def test_a_working_gpu_is_chosen_and_logged(working_gpu, caplog, device, name):
    with caplog.at_level(logging.INFO, "fedserve"):
        assert choose_backend(device).name == name
    assert f"Computing on {name}: host shim" in caplog.text and "passed" in caplog.text


@pytest.mark.parametrize(
    ("given", "folder"), [({}, "/caches/cupy"), ({"CUPY_CACHE_DIR": "/own"}, "/own")]
)
def test_compiled_kernels_go_with_the_services_other_caches(gpu, monkeypatch, given, folder):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": "/caches", **given})
    load_cupy()
    assert os.environ["CUPY_CACHE_DIR"] == folder


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_an_extra_brings_the_compiler_and_a_cupy_that_reads_its_cache(extra):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    (cupy,) = map(Requirement, project["project"]["optional-dependencies"][extra])
    assert cupy.extras == {"ctk"} and list(cupy.specifier.filter(["14.0", "14.2"])) == ["14.2"]


def test_cupy_takes_back_what_lies_idle_in_torchs_pool(working_gpu, monkeypatch):
    backend = choose_backend("cuda")
    matrix = backend.matrix(backend.from_host([[1], [2], [3]]))
    working_gpu.free_bytes = 0
    with pytest.raises(DeviceError, match="cuda:0 failed: Out of memory"):
        matrix.median()
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(working_gpu, "free_bytes", 99))
    assert backend.to_host(matrix.median()) == [2]


def test_a_programs_own_allocator_is_left_alone(working_gpu):
    working_gpu.allocator = own = lambda size: None
    assert choose_backend("cuda").xp.cuda.get_allocator() is own


def test_torch_gets_cupys_idle_memory_only_on_a_card_that_is_nearly_full(working_gpu):
    backend, emptied = choose_backend("cuda"), []
    working_gpu.pool.free_all_blocks = lambda: emptied.append(working_gpu.free_bytes)
    for working_gpu.free_bytes in (1 << 30, 1 << 20):
        backend.to_torch(backend.from_host([1]))
    assert emptied == [1 << 20]


def test_a_missing_card_lists_those_that_exist(working_gpu):
    with pytest.raises(DeviceError, match="no cuda:2; choose from cuda:0, cuda:1"):
        choose_backend("cuda:2")


@pytest.mark.parametrize("device", ["gpu", "", "cuda:", "cuda:-1", "cpu:0", "cuda:" + "9" * 50])
def test_an_unknown_device_lists_the_choices(device):
    with pytest.raises(ConfigError, match="auto, cpu, cuda, cuda:N"):
        choose_backend(device)


def test_the_cpu_loads_nothing_of_cuda():
    script = """
import sys, numpy, fedserve
from fedserve.kernels.devices import choose_backend
choose_backend("cpu"), fedserve.aggregate(numpy.ones((3, 2)))
assert not {"cupy", "torch", "fedserve.kernels.cuda"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def doctor(*options):
    result = CliRunner().invoke(build_app(), ["doctor", *options], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_doctor_lists_cards_targets_and_versions(working_gpu):
    report = json.loads(doctor("--json"))
    assert report["auto"] == "cuda:0"
    assert [card["problem"] for card in report["cuda"]["cards"]] == [None, None]
    assert report["versions"]["torch"] == torch.__version__
    text = doctor()
    assert "cuda:1: host shim" in text and report["cpu"]["target"] in text
    assert "CUDA driver: 13.0" in text


@pytest.mark.parametrize(
    "fault", [without_cupy, with_a_home_that_cannot_be_written, with_wrong_sums]
)
def test_doctor_says_why_there_is_no_gpu(working_gpu, monkeypatch, fault):
    fault(working_gpu, monkeypatch)
    assert re.search(f"not usable: .*{FAULTS[fault]}", doctor())
    assert json.loads(doctor("--json"))["auto"] == "cpu"
