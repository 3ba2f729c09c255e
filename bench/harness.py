"""Checks and times several forms of one job. Needs only NumPy."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.machine import with_peak_memory
from bench.results import Measurement, Role, Setting
from fedserve.errors import FedserveError
from fedserve.kernels.base import Backend, Row, RowStore

Reference = Callable[[NDArray[np.float64]], NDArray[np.float64]]

_PROBE_VALUES = 2_000_000
_MOST_REPEATS = 1000
_TOLERANCE = 1e-3  # of the largest value; float32 peers need this much


class WrongResult(FedserveError):
    """A form disagrees with the reference, so its speed would mean nothing."""


@dataclass(frozen=True)
class Effort:
    seconds: float = 1.0
    """Each form repeats for about this long, and at least three times unless it is slow."""
    patience: float = 2.0
    """A slower form runs only once or, if another peer clearly beats it, on fewer columns."""


QUICK = Effort(seconds=0.25, patience=0.5)


@dataclass(frozen=True)
class Form:
    """One way to do a job."""

    name: str
    role: Role
    run: Callable[[Any], Any]
    prepare: Callable[[Any], Any] = lambda rows: rows
    """Untimed: from the back end's 2-D array to what `run` takes."""
    reference: Reference | None = None
    """For a form whose definition differs from the job's."""


class Device:
    """Where forms run. A GPU overrides `wait` and `to_host`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def wait(self) -> None:
        """Returns when all queued work is done."""

    def to_host(self, result: Any) -> NDArray[Any]:
        return np.asarray(result)

    def seconds(self, call: Callable[[], Any]) -> float:
        self.wait()
        start = time.perf_counter()
        call()
        self.wait()
        return time.perf_counter() - start


def make_updates(n: int, d: int) -> NDArray[np.float32]:
    """Gaussian rows. One is nearest to all others, so that every variant of Krum picks it."""
    rows = np.random.default_rng(0).standard_normal((n, d), dtype=np.float32)
    rows[n // 2] *= 0.25
    return rows


def filled(store: RowStore, rows: Sequence[NDArray[np.float32]] | NDArray[np.float32]) -> list[Row]:
    for slot, row in enumerate(rows):
        store.write(slot, 0, np.ascontiguousarray(row).data)
    return [store.row(slot) for slot in range(len(rows))]


def check(name: str, actual: NDArray[Any], expected: NDArray[Any]) -> None:
    allowed = _TOLERANCE * np.abs(expected).max()
    if actual.shape != expected.shape or not (np.abs(actual - expected) <= allowed).all():
        raise WrongResult(f"{name} gave a wrong result, so nothing was timed")


def measure(
    setting: Setting,
    forms: Sequence[Form],
    reference: Reference,
    rows: Any,
    device: Device,
    effort: Effort,
) -> list[Measurement]:
    """Checks every form against float64 on some columns, and the forms against each other on all
    of them; then times them in turns, so that a drifting machine affects them alike."""
    probe = rows[:, : max(_PROBE_VALUES // setting.n, 1)].copy()
    estimates = {form.name: _probe(form, reference, probe, device) for form in forms}
    scale = setting.d / probe.shape[1]
    best_peer = min((estimates[form.name] for form in forms if form.role == "peer"), default=0.0)

    measurements, pending, agreed = [], [], None
    for form in forms:
        measurement = Measurement(setting, form.name, form.role, [])
        measurements.append(measurement)
        if form.role == "peer" and estimates[form.name] > max(
            effort.patience / scale, 2 * best_peer
        ):
            measurement.seconds, measurement.scaled = [estimates[form.name] * scale], True
            continue
        call = partial(form.run, form.prepare(rows))
        result, warm_up, measurement.extra_bytes = _warm_up(call, device)
        if form.role != "floor" and form.reference is None:
            agreed = result if agreed is None else agreed
            check(f"{form.name} ({setting.case})", result, agreed)
        if warm_up > effort.patience and form.role == "peer":
            measurement.seconds.append(device.seconds(call))
        else:
            pending.append((measurement.seconds, call))

    while pending:
        for seconds, call in pending:
            seconds.append(device.seconds(call))
        pending = [
            (seconds, call)
            for seconds, call in pending
            if len(seconds) < 3 or (len(seconds) < _MOST_REPEATS and sum(seconds) < effort.seconds)
        ]
    return measurements


def _probe(form: Form, reference: Reference, probe: Any, device: Device) -> float:
    call = partial(form.run, form.prepare(probe))
    result = device.to_host(call())
    if form.role != "floor":
        exact = device.to_host(probe).astype(np.float64)
        check(form.name, result, (form.reference or reference)(exact))
    return device.seconds(call)


def _warm_up(call: Callable[[], Any], device: Device) -> tuple[NDArray[Any], float, int | None]:
    start = time.perf_counter()
    result, rise = with_peak_memory(call)
    host = device.to_host(result)
    extra = None if rise is None else max(rise - host.nbytes, 0)
    return host, time.perf_counter() - start, extra
