"""Generators of one thread's own, behind the names of the global ones.

While any thread has them, the libraries' module-level names are stand-ins that look at who calls.
"""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np

_thread = threading.local()
_replacing = threading.Lock()
_originals: dict[tuple[Any, str], Any] = {}
_users = 0


def has_private_generators() -> bool:
    return bool(getattr(_thread, "generators", None))


def _own(library: str) -> Any:
    return getattr(_thread, "generators", {}).get(library)


@contextmanager
def private_generators(seed: int) -> Iterator[None]:
    generators = {"random": random.Random(seed), "numpy": np.random.RandomState(seed % 2**32)}
    with ExitStack() as stack:
        if "torch" in sys.modules:
            from fedserve.seeding.torch_draws import drawing_privately

            generators["torch"] = stack.enter_context(drawing_privately(seed))
        stack.enter_context(_stand_ins())
        stack.callback(setattr, _thread, "generators", getattr(_thread, "generators", {}))
        _thread.generators = generators
        yield


@contextmanager
def _stand_ins() -> Iterator[None]:
    global _users
    with _replacing:
        if not _users:
            _replace_functions(random, "random", random.Random)
            _replace_functions(np.random, "numpy", np.random.RandomState)
            _replace_generator(np.random.mtrand, "_rand", "numpy")  # scikit-learn's default
        module = sys.modules.get("torch.random")  # where manual_seed and get_rng_state look
        if module and (module, "default_generator") not in _originals:
            _replace_generator(module, "default_generator", "torch")
        _users += 1
    try:
        yield
    finally:
        with _replacing:
            _users -= 1
            while _originals and not _users:
                (module, name), original = _originals.popitem()
                setattr(module, name, original)


def _replace_functions(module: Any, library: str, generator_type: type) -> None:
    for name in module.__all__:
        if hasattr(generator_type, name):
            original = _originals[module, name] = getattr(module, name)
            setattr(module, name, _forwarding(original, library, name))


def _forwarding(original: Callable[..., Any], library: str, name: str) -> Callable[..., Any]:
    @wraps(original, assigned=("__name__", "__doc__"), updated=())
    def forward(*arguments: Any, **options: Any) -> Any:
        own = _own(library)
        return (original if own is None else getattr(own, name))(*arguments, **options)

    return forward


def _replace_generator(module: Any, name: str, library: str) -> None:
    original = _originals[module, name] = getattr(module, name)
    setattr(module, name, _CallersGenerator(original, library))


class _CallersGenerator:
    """Forwards even `__class__`, so that `isinstance` takes it for the real thing."""

    def __init__(self, original: Any, library: str) -> None:
        self._choice = lambda: _own(library) or original

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_choice")(), name)
