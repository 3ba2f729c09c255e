"""The rules as plain functions of an array, with no server."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedserve.errors import ConfigError
from fedserve.kernels.base import Floats
from fedserve.kernels.devices import on_device_of
from fedserve.rules.arrays import read_updates
from fedserve.rules.base import Outcome, RoundContext
from fedserve.rules.memory import VectorMemory
from fedserve.rules.parameters import whole
from fedserve.rules.registry import BUILT_IN, PRE_STEPS, default_f, make_rule

_BY_COORDINATE = ("fedavg", "median", "trimmed-mean", "mean-around-median")


def aggregate(
    updates: Any,
    rule: str = "median",
    *,
    f: int | None = None,
    threads: int | None = None,
    **params: Any,
) -> Any:
    """Combines n updates into one: (n, d) NumPy, PyTorch or CuPy in, (d,) of the same kind out.

    A list of rows works too, and a list of state dicts gives one. The result's type is the one
    that holds every row, and the input is never changed or aliased. `f`, the number of attackers
    to allow for, defaults to a fifth of n, and at least 1. `params` are the rule's own and those of
    `explain`. A row holding NaN or infinity, an unknown parameter or an n too small for the rule
    raises a `ValueError`.

    >>> aggregate([[1, 7], [2, 6], [40, -30]], rule="median")
    array([2., 6.], dtype=float32)
    """
    return explain(updates, rule, f=f, threads=threads, **params).update


def explain(
    updates: Any,
    rule: str = "median",
    *,
    f: int | None = None,
    threads: int | None = None,
    strict: bool = True,
    num_examples: ArrayLike | None = None,
    client_ids: Sequence[str] | None = None,
    memory: VectorMemory | None = None,
    round_number: int = 1,
    **params: Any,
) -> Outcome:
    """Like `aggregate`, but returns the whole `Outcome`, with each row's weight and score.

    `num_examples` weights `fedavg` and `clipped-mean`. Rules that remember earlier rounds keep
    their state in `memory`, a dict passed to each call, and tell rows apart by `client_ids`.
    `round_number` seeds what a rule draws at random, such as the groups of `bucketing`.
    """
    if _are_models(updates):
        from fedserve.rules.models import combine

        options: dict[str, Any] = {
            "strict": strict,
            "num_examples": num_examples,
            "client_ids": client_ids,
            "round_number": round_number,
        }
        on_rows = partial(
            explain, rule=rule, f=f, threads=threads, memory=memory, **options, **params
        )
        has_pre_step = any(map(params.get, PRE_STEPS))
        return combine(updates, on_rows, rule in _BY_COORDINATE and not has_pre_step)
    threads = None if threads is None else whole("threads", threads, least=1)
    with on_device_of(updates[0] if isinstance(updates, list | tuple) and updates else updates):
        matrix, restore = read_updates(updates, threads)
        n = matrix.n
        method = make_rule(rule, {"f": f, **params}, clients_per_round=n, strict=strict)
        if n < method.min_updates:
            raise ConfigError(
                f"{method.name} with f = {default_f(n) if f is None else f} needs at least "
                f"{method.min_updates} updates, but got {n}"
            )
        if client_ids is not None and not len(client_ids) == len(set(client_ids)) == n:
            raise ConfigError(f"client_ids must be {n} different ids, one for each update")
        context = RoundContext(
            client_ids=[str(row) for row in range(n)] if client_ids is None else client_ids,
            examples=np.ones(n) if num_examples is None else _counts(num_examples, n),
            number=whole("round_number", round_number),
            vectors={} if memory is None else memory,
            stands_alone=memory is None,
        )
        if not (method.reads_every_row and context.examples.all()):
            _ = matrix.squared_norms  # raises for a row that is not finite
        outcome = method.aggregate(matrix, context)
        if outcome.update is None:
            raise ConfigError(f"{method.name} gave no update: {outcome.alert}")
        # Someone else's rule may hand back one of the caller's rows.
        update = outcome.update if rule in BUILT_IN else outcome.update.copy()
        return replace(outcome, update=restore(update))


def _are_models(updates: Any) -> bool:
    first = updates[0] if isinstance(updates, list | tuple) and updates else None
    if isinstance(first, list | tuple):  # a list of layers, as Flower has them, or of numbers
        return any(getattr(layer, "ndim", 0) or isinstance(layer, tuple) for layer in first[:2])
    return isinstance(first, Mapping)


def _counts(num_examples: ArrayLike, n: int) -> Floats:
    counts = np.asarray(num_examples)
    if counts.shape == (n,) and counts.dtype.kind in "iuf":
        counts = counts.astype(np.float64)
        if np.isfinite(counts.sum()) and counts.min() >= 0:
            return counts
    raise ConfigError(f"num_examples must be {n} finite numbers, none negative")
