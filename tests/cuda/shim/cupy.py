"""The part of CuPy's interface that fedserve uses, with faults that a test can switch on."""

import ctypes
import threading
import time
from collections import deque
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.cuda.shim import kernels
from tests.cuda.shim.arrays import FUNCTIONS, ndarray


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    def __init__(self, gpu, index):
        self.gpu, self.id = gpu, index

    def __enter__(self):
        self._previous = self.gpu.current.id
        self.gpu.cuda.runtime.setDevice(self.id)

    def __exit__(self, *_):
        self.gpu.cuda.runtime.setDevice(self._previous)

    def require_current(self):
        self.gpu.check()
        if self.gpu.current is not self:
            raise ValueError(f"the array is on {self.id}, not the current {self.gpu.current.id}")

    def _unwrap(self, value):
        if isinstance(value, np.ndarray):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        if isinstance(value, list | tuple):
            return type(value)(map(self._unwrap, value))
        if isinstance(value, ndarray):
            value.device.require_current()
            return value.values
        return value

    def compute(self, function, *args, **kwargs):
        self.require_current()
        kwargs = {name: self._unwrap(value) for name, value in kwargs.items()}
        with np.errstate(all="ignore"):
            result = function(*self._unwrap(args), **kwargs)
        is_array = isinstance(result, np.ndarray | np.generic)
        return ndarray(np.asarray(result), self) if is_array else result


class Event:
    def __init__(self, disable_timing=False):
        self._stream, self._position = None, 0

    def record(self, stream):
        self._stream, self._position = stream, stream.issued
        self.time = time.perf_counter()

    def synchronize(self):
        if self._stream is not None:
            self._stream.run_until(self._position)


class Stream:
    """Copies happen as late as they may: only when something waits for them."""

    def __init__(self, gpu):
        self._gpu = gpu
        self.pending = deque()
        self.issued = 0
        self.waits = 0

    def __enter__(self):
        """Kernels run at once, so those of this stream need its earlier copies now."""
        self.synchronize()

    def __exit__(self, *_):
        pass

    def copy_later(self, source, size, copy):
        self._gpu.check()
        if not any(0 <= source - block.ptr <= len(block) - size for block in self._gpu.pinned):
            raise AssertionError("an asynchronous copy needs pinned memory")
        self.pending.append(copy)
        self.issued += 1

    def run_until(self, position):
        self._gpu.check()
        while self.issued - len(self.pending) < position:
            self.pending.popleft()()

    def synchronize(self):
        self.run_until(self.issued)

    def record(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.waits += 1
        event.synchronize()


class EmulatedCupy(ModuleType):
    """Kernels run at once, as if on the default stream."""

    __version__ = "emulated"
    ndarray = ndarray
    float32, float64 = np.float32, np.float64

    def __init__(self, cards=1, free_bytes=8 << 30):
        super().__init__("cupy")
        self.cards = [Device(self, index) for index in range(cards)]
        self.pinned, self.streams, self.launched = [], [], []
        self.bytes_to_host = self.bytes_from_host = 0
        self.fail_at = None
        """Part of a kernel's name. Launching it breaks the card for good, as real faults do."""
        self._fault = None
        self._thread = threading.local()
        self.free_bytes = free_bytes
        self.pool = SimpleNamespace(free_all_blocks=lambda: None, malloc=self._malloc)
        self.allocator = self.pool.malloc

        def new_stream(non_blocking):
            self.streams.append(Stream(self))
            return self.streams[-1]

        new_stream.null = Stream(self)
        card = {"name": b"host shim", "major": 0, "minor": 0, "totalGlobalMem": free_bytes}
        self.cuda = SimpleNamespace(
            Event=Event,
            Stream=new_stream,
            get_elapsed_time=lambda start, end: 1000 * (end.time - start.time),
            alloc_pinned_memory=self._alloc_pinned,
            get_allocator=lambda: self.allocator,
            set_allocator=lambda allocator: setattr(self, "allocator", allocator),
            compiler=SimpleNamespace(CompileException=type("CompileException", (Exception,), {})),
            driver=SimpleNamespace(CUDADriverError=type("CUDADriverError", (RuntimeError,), {})),
            memory=SimpleNamespace(OutOfMemoryError=type("OutOfMemoryError", (MemoryError,), {})),
            runtime=SimpleNamespace(
                CUDARuntimeError=CUDARuntimeError,
                driverGetVersion=lambda: 13000,
                deviceSynchronize=self.check,
                getDeviceCount=lambda: cards,
                getDeviceProperties=lambda index: card,
                memGetInfo=lambda: (self.free_bytes, free_bytes),
                setDevice=lambda index: setattr(self._thread, "card", self.cards[index]),
            ),
        )
        for name in FUNCTIONS:
            setattr(self, name, self._on_device(getattr(np, name)))

    @property
    def current(self):
        return getattr(self._thread, "card", self.cards[0])

    def check(self):
        if self._fault:
            raise CUDARuntimeError(self._fault)

    def _on_device(self, function):
        return lambda *args, **kwargs: self.current.compute(function, *args, **kwargs)

    def _alloc_pinned(self, size):
        block = type("PinnedMemoryPointer", (ctypes.c_ubyte * size,), {})()
        block.ptr = ctypes.addressof(block)
        self.pinned.append(block)
        return block

    def get_default_memory_pool(self):
        return self.pool

    def _malloc(self, size):
        if size > self.free_bytes:
            raise self.cuda.memory.OutOfMemoryError(f"Out of memory allocating {size:,} bytes")

    def empty(self, shape, dtype):
        self.allocator(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        array = self.zeros(shape, dtype)
        array.values.view(np.uint8).fill(0xFF)  # NaN, should anything read it unwritten
        return array

    def asarray(self, a, dtype=None, order=None, *, blocking=False):
        self.check()
        if isinstance(a, ndarray):
            return self.current.compute(np.asarray, a, dtype, order)
        self.bytes_from_host += np.asarray(a).nbytes
        return ndarray(np.array(a, dtype, order=order or "K"), self.current)

    def from_dlpack(self, array):
        return ndarray(np.from_dlpack(array), self.current)

    def RawModule(self, code, *, options, name_expressions):
        def get_function(name):
            assert name in name_expressions
            return lambda grid, block, args: self._launch(code, name, grid, block, args)

        return SimpleNamespace(get_function=get_function)

    def _launch(self, code, name, grid, block, args):
        self.check()
        for argument in args:
            if isinstance(argument, ndarray):
                argument.device.require_current()
        self.launched.append(name)
        if self.fail_at is not None and self.fail_at in name:
            self._fault = "cudaErrorIllegalAddress: an illegal memory access was encountered"
        else:  # like a real one, a fault shows at the next call
            self._fault = kernels.run(kernels.build(code, name), grid, block, args)
