"""Hands a thread's own generator to each torch operator that would use the global one.

A TorchDispatchMode would send every operator through Python and turn off fused paths. A dispatch
key that is on for this thread alone, and that all other operators fall through, costs them nothing.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_KEY_NAME = "TESTING_ONLY_GenericMode"  # the one mode key that torch itself leaves unused
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_thread = threading.local()


@contextmanager
def drawing_privately(seed: int) -> Iterator[torch.Generator]:
    """Yields the CPU's generator. Other devices get theirs on first use."""
    outer = getattr(_thread, "seed", None), getattr(_thread, "by_device", None)
    _thread.seed, _thread.by_device = seed, {}
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY):
            yield _generator(torch.device("cpu"))
    finally:
        _thread.seed, _thread.by_device = outer


def _generator(device: torch.device) -> torch.Generator:
    if device not in _thread.by_device:
        _thread.by_device[device] = torch.Generator(device).manual_seed(_thread.seed)
    return _thread.by_device[device]


def _kernel(operator: Any, position: int | None) -> Callable[..., Any]:
    def draw(*arguments: Any, **options: Any) -> Any:
        given = [*arguments, *options.values()]
        devices = [value.device for value in given if isinstance(value, torch.Tensor)]
        device = torch.device(options.get("device") or next(iter(devices), "cpu"))
        # torch's own threads, such as autograd's, inherit the key but have no generators.
        wanted = getattr(_thread, "by_device", None) and device.type in ("cpu", "cuda")
        if wanted and not any(isinstance(value, torch.Generator) for value in given):
            if position is not None and position < len(arguments):
                arguments = (*arguments[:position], _generator(device), *arguments[position + 1 :])
            else:
                options["generator"] = _generator(device)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
            return operator(*arguments, **options)

    return draw


def _fused_dropout(values: torch.Tensor, share: float, train: bool | None) -> Any:
    """What dropout is on a GPU. It takes no generator, so its mask is drawn apart."""
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    with torch._C._IncludeDispatchKeyGuard(_KEY):
        kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - share)
    return values * kept * (1 / (1 - share) if share < 1 else 0), kept


def _register() -> list[torch.library.Library]:
    """Most operators without a `generator` are made of those that have one."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for schema in torch._C._jit_get_all_schemas():
        for position, argument in enumerate(schema.arguments):
            if argument.name == "generator" and schema.name.startswith("aten::"):
                overloads = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
                operator = getattr(overloads, schema.overload_name or "default")
                if torch._C._dispatch_has_kernel(operator.name()):
                    kernel = _kernel(operator, None if argument.kwarg_only else position)
                    aten.impl(operator, kernel, _KEY_NAME)
    aten.impl("native_dropout", _fused_dropout, _KEY_NAME)
    return [others, aten]


_libraries = _register()  # a registration lasts as long as its library
