"""NVRTC from its PyPI wheel, through ctypes. It compiles without a driver or a card."""

import ctypes
import re
from dataclasses import dataclass
from functools import cache
from importlib.metadata import files

from fedserve.kernels.cuda.catalogue import OPTIONS


@dataclass
class Usage:
    registers: int
    stack_bytes: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str
    cubin: bytes


@cache
def _library():
    paths = {file.name.split(".")[0]: str(file.locate()) for file in files("nvidia-cuda-nvrtc")}
    ctypes.CDLL(paths["libnvrtc-builtins"])  # NVRTC looks for it by name
    return ctypes.CDLL(paths["libnvrtc"])


def _output(program, kind):
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{kind}")(program, buffer)
    return buffer.raw


def compile_kernel(kernel, architecture):
    """Compiles with the options that CuPy would use, and reads ptxas' report."""
    nvrtc, program = _library(), ctypes.c_void_p()
    code, file = kernel.code.encode(), kernel.file.encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), code, file, 0, None, None) == 0
    assert nvrtc.nvrtcAddNameExpression(program, kernel.name.encode()) == 0
    options = [*OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
    packed = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), packed)
    log = _output(program, "ProgramLog").decode()
    assert status == 0 and "warning" not in log, log
    symbol = ctypes.c_char_p()
    assert nvrtc.nvrtcGetLoweredName(program, kernel.name.encode(), ctypes.byref(symbol)) == 0
    report = log.split(f"Function properties for {symbol.value.decode()}\n")[1]
    report = report.split("Compiling entry")[0]

    def total(pattern):
        return sum(map(int, re.findall(pattern, report)))

    usage = Usage(
        registers=int(re.search(r"Used (\d+) registers", report)[1]),
        stack_bytes=int(re.search(r"(\d+) bytes stack frame", report)[1]),
        spilled_bytes=total(r"(\d+) bytes spill"),
        shared_bytes=total(r"(\d+) bytes smem"),
        ptx=_output(program, "PTX").decode(),
        cubin=_output(program, "CUBIN"),
    )
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return usage
