"""Turns what a site's code reports into what can be sent. A bad metric never costs an update."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fedserve.errors import ConfigError
from fedserve.site_metrics import MAX_METRICS, is_metric_name
from fedserve.tensors.frameworks import is_torch_module

log = logging.getLogger("fedserve")

Evaluate = Callable[[Any], Mapping[str, Any] | None]

_EXAMPLES, _MOST_EXAMPLES = "num_examples", 2**63 - 1
_PREFIX = "train_"


class Reporter:
    def __init__(self) -> None:
        self._evaluated: set[str] = set()
        self._warned: set[str] = set()

    def evaluated(self, evaluate: Evaluate, model: Any) -> tuple[dict[str, float], int]:
        """The metrics, and the number of examples or else 0."""
        with _evaluating(model):
            result = evaluate(model)
        metrics = self._numbers(result, "evaluate must return")
        examples = metrics.pop(_EXAMPLES, 0)
        self._evaluated.update(metrics)
        return self._fewest(metrics), int(examples) if 0 < examples < _MOST_EXAMPLES else 0

    def submitted(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        """A name that `evaluate` uses too gets a prefix."""
        try:
            numbers = self._numbers(metrics, "metrics must be")
        except ConfigError as error:
            self._warn(f"{error}; they are left out")
            return {}
        return self._fewest({_PREFIX * (k in self._evaluated) + k: x for k, x in numbers.items()})

    def _numbers(self, given: Any, demand: str) -> dict[str, float]:
        if not (given is None or isinstance(given, Mapping)):
            kind = type(given).__name__
            raise ConfigError(f'{demand} a dict such as {{"accuracy": 0.9}}, not a {kind}')
        numbers = {}
        for name, value in (given or {}).items():
            if not is_metric_name(name):
                self._warn(
                    f"the metric {name!r:.80} is left out: a name has up to 64 letters, digits, "
                    "spaces and the marks _ . / @ : % ( ) + -, and starts with a letter or digit"
                )
                continue
            try:
                numbers[name] = float(value.item() if hasattr(value, "item") else +value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                self._warn(f"the metric {name!r} is left out: it is not a single number")
        return numbers

    def _fewest(self, metrics: dict[str, float]) -> dict[str, float]:
        if len(metrics) > MAX_METRICS:
            self._warn(f"only the first {MAX_METRICS} of {len(metrics)} metrics are sent")
        return dict(list(metrics.items())[:MAX_METRICS])

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Else held-out data could enter BatchNorm's statistics, or training run without dropout."""
    modes = [(part, part.training) for part in model.modules()] if is_torch_module(model) else []
    if modes:
        model.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
