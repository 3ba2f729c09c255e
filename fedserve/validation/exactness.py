"""torch's settings for work on a card: float32 without TF32, and kernels that repeat their bits.

They belong to the whole process, so the first thread that needs them sets them, and the last one
puts back what was there.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from operator import attrgetter
from typing import Any, NamedTuple


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]
    wanted: Any

    def make(self, value: Any) -> None:
        """Only if it differs: a precision that is written no longer follows the general one."""
        with suppress(RuntimeError):
            if self.read() == value:
                return
        self.write(value)


def _attribute(path: str, wanted: Any) -> _Setting:
    torch, (owner, _, name) = sys.modules["torch"], path.rpartition(".")
    return _Setting(
        lambda: attrgetter(path)(torch),
        lambda value: setattr(attrgetter(owner)(torch), name, value),
        wanted,
    )


def _exact_settings() -> list[_Setting]:
    torch = sys.modules["torch"]
    return [
        # The older names first: they also set the newer ones, and raise while the two disagree.
        _attribute("backends.cudnn.allow_tf32", False),
        _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        *(
            _attribute(f"backends.{operation}.fp32_precision", "ieee")
            for operation in ("cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.matmul")
        ),
        _attribute("backends.cudnn.deterministic", True),
        _attribute("backends.cudnn.benchmark", False),
        # In mode 1, an operator that has no deterministic kernel warns, and does not fail.
        _Setting(
            torch.are_deterministic_algorithms_enabled,
            lambda is_on: torch.set_deterministic_debug_mode(int(is_on)),
            True,
        ),
        _attribute("utils.deterministic.fill_uninitialized_memory", False),
    ]


class _Shared:
    def __init__(self, settings: Callable[[], list[_Setting]]) -> None:
        self._settings, self._lock, self._users = settings, threading.Lock(), 0
        self._found: list[tuple[_Setting, Any]] = []

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1:
                    self._apply()
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    for setting, value in self._found:
                        setting.make(value)

    def _apply(self) -> None:
        self._found = []
        for setting in self._settings():
            # torch lacks the newer names before 2.9, and since then hides overruled older ones.
            with suppress(AttributeError, RuntimeError):
                self._found.append((setting, setting.read()))
        for setting, _ in self._found:
            setting.make(setting.wanted)


_EXACT = _Shared(_exact_settings)
_WITHOUT_CUDNN = _Shared(lambda: [_attribute("backends.cudnn.enabled", False)])


def exactly(device: str) -> AbstractContextManager[None]:
    return _EXACT.held() if device != "cpu" and "torch" in sys.modules else nullcontext()


def without_cudnn(device: str) -> AbstractContextManager[None]:
    return _WITHOUT_CUDNN.held() if device != "cpu" else nullcontext()
