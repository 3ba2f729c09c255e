"""Builds a kernel with the host compiler, and calls it with arguments packed as CuPy packs them."""

import ctypes
import hashlib
import itertools
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.cuda.shim.arrays import ndarray

_COMPILER = "g++"
_SANITIZE = "FEDSERVE_SHIM_SANITIZE"
_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]
_launches = itertools.count()


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint) for name in ("x", "y", "threads", "backwards", "count")),
        ("arguments", ctypes.c_void_p),
        ("sizes", ctypes.c_void_p),
    )


def run_sanitized(*arguments):
    """Runs Python in a process whose kernels are built with ASan and UBSan."""
    runtime = subprocess.check_output([_COMPILER, "-print-file-name=libasan.so"], text=True).strip()
    environment = {
        **os.environ,
        _SANITIZE: "1",
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:quarantine_size_mb=32",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=_HERE.parents[2], env=environment, capture_output=True, text=True
    )


def _load(source, flags, mode=ctypes.RTLD_LOCAL):
    with TemporaryDirectory() as folder:
        library = Path(folder, hashlib.sha256(source.encode()).hexdigest() + ".so")
        command = [_COMPILER, *_FLAGS, *flags, f"-I{_HERE}", "-xc++", "-", "-o", library]
        plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run(command, input=source.encode(), check=True, env=plain)
        return ctypes.PyDLL(library, mode)  # keeps the GIL: one grid runs at a time


@cache
def _scheduler():
    flags = ["-O2", "-fcf-protection=none", "-fno-semantic-interposition"]
    return _load('#include "scheduler.cpp"', flags, ctypes.RTLD_GLOBAL)


@cache
def build(code, name):
    _scheduler()
    entry = f"""
        extern "C" const char* launch(const shim::Launch* given) {{
          return shim::launch(&{name}, *given);
        }}"""
    flags = ["-Og", *_SANITIZERS] if os.environ.get(_SANITIZE) else ["-O1"]
    function = _load(f'#include "device.h"\n{code}\n{entry}', flags).launch
    function.restype = ctypes.c_char_p
    return function


def _packed(argument):
    if isinstance(argument, ndarray):
        return np.array(argument.data.ptr, dtype=np.uint64)
    if not isinstance(argument, np.ndarray | np.generic) or argument.size != 1:
        raise TypeError("only NumPy scalars and arrays of size one are passed by value")
    return np.array(argument)


def run(function, grid, block, arguments):
    """None, or what the kernel did wrong."""
    assert type(grid) is type(block) is type(arguments) is tuple
    packed = [_packed(argument) for argument in arguments]
    pointers = np.array([value.ctypes.data for value in packed], dtype=np.uint64)
    sizes = np.array([value.nbytes for value in packed], dtype=np.uint64)
    (x, y), (threads,) = (*grid, 1)[:2], block
    backwards = next(_launches) % 2
    launch = _Launch(x, y, threads, backwards, len(packed), pointers.ctypes.data, sizes.ctypes.data)
    fault = function(ctypes.byref(launch))
    return fault and fault.decode()
