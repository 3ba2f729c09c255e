"""The kernels without Python: under sanitizers, and on emulated CPUs of other kinds."""

import os
import platform
import shutil
import sys
from pathlib import Path

import pytest

from fedserve.kernels.cpu import available_targets
from tests.kernels.processes import run

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]


def program(name):
    beside_python = str(Path(sys.executable).parent)
    found = shutil.which(name) or shutil.which(name, path=beside_python)
    return found or pytest.skip(f"{name} is not installed")


def build(folder, *options):
    cmake = program("cmake")
    run(cmake, "-S", Path(__file__).with_name("standalone"), "-B", folder, *options)
    run(cmake, "--build", folder, "--parallel", str(os.cpu_count()))
    return folder / "check_kernels"


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    binary = build(
        tmp_path,
        "-DCMAKE_BUILD_TYPE=Debug",
        f"-DCMAKE_CXX_FLAGS={flags}",
        "-DCMAKE_CXX_FLAGS_DEBUG=-g1",
    )
    assert run(binary).split() == available_targets()


def test_on_aarch64(tmp_path):
    emulator = program("qemu-aarch64")
    binary = build(
        tmp_path,
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={program('aarch64-linux-gnu-g++')}",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    )
    assert run(emulator, binary).split() == ["baseline"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="builds for the host")
def test_on_older_x86_cpus(tmp_path):
    emulator, binary = program("qemu-x86_64"), build(tmp_path, "-DCMAKE_BUILD_TYPE=Release")
    assert run(emulator, "-cpu", "core2duo", binary).split() == ["baseline"]
    assert run(emulator, "-cpu", "Haswell", binary).split() == ["avx2", "baseline"]
