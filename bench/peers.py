"""The same rules in ByzFL, ByzPy and Flower. Each gets its input ready-made in its own format."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np
import torch

from bench.harness import Form, Reference
from bench.jobs import (
    RULE_REFERENCES,
    STEPS,
    around_median,
    attackers,
    bucket_order,
    multi_krum,
    then,
)
from fedserve.kernels.base import Floats

_SPARING_NONE = partial(multi_krum, spared=0)


def _lower_median(rows: Floats) -> Floats:
    return np.sort(rows, axis=0)[(len(rows) - 1) // 2]


def byzfl_modules() -> tuple[Any, Any]:
    """Its rules, and its steps before a rule."""
    # The package's __init__ imports torchvision, which its aggregators do not need.
    if "byzfl" not in sys.modules and (spec := find_spec("byzfl")):
        sys.modules["byzfl"] = module_from_spec(spec)
    rules = import_module("byzfl.aggregators.aggregators")
    return rules, import_module("byzfl.aggregators.preaggregators")


def _byzfl_forms(label: str) -> dict[str, list[Form]]:
    rules, steps = byzfl_modules()
    median = rules.Median()
    runs = {
        "fedavg": rules.Average(),
        "median": median,
        "trimmed-mean": lambda x: rules.TrMean(attackers(x))(x),
        "krum": lambda x: rules.Krum(attackers(x))(x),
        "multi-krum": lambda x: rules.MultiKrum(attackers(x))(x),
        "mean-around-median": lambda x: rules.Meamed(attackers(x))(x),
        "arc+median": lambda x: median(steps.ARC(attackers(x))(x * 1)),  # it clips in place
        "nnm+median": lambda x: median(steps.NNM(attackers(x))(x)),
    }
    # A form with its own reference is checked on fewer columns, where no near tie splits them.
    own = {rule: RULE_REFERENCES[rule] for rule in ("mean-around-median", "nnm+median")}
    own["multi-krum"] = _SPARING_NONE
    return {
        rule: [
            Form(f"{label}, NumPy", "peer", run, reference=own.get(rule)),
            Form(f"{label}, PyTorch", "peer", run, torch.from_numpy, own.get(rule)),
        ]
        for rule, run in runs.items()
    }


def _byzpy_forms(label: str) -> dict[str, list[Form]]:
    by_column, by_distance, by_norm = (
        import_module(f"byzpy.aggregators.{kind}_wise")
        for kind in ("coordinate", "geometric", "norm")
    )
    steps, median = (
        import_module("byzpy.pre_aggregators"),
        by_column.CoordinateWiseMedian().aggregate,
    )

    def with_f(rule: Any) -> Callable[[Any], Any]:
        return lambda x: rule(attackers(x)).aggregate(x)

    def before_median(make_step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: median(make_step(x).pre_aggregate(x))

    runs = {
        "median": median,
        "trimmed-mean": with_f(by_column.CoordinateWiseTrimmedMean),
        "krum": with_f(by_distance.Krum),
        "multi-krum": lambda x: by_distance.MultiKrum(
            attackers(x), len(x) - attackers(x)
        ).aggregate(x),
        "mean-around-median": with_f(by_column.MeanOfMedians),
        "cge": with_f(by_norm.ComparativeGradientElimination),
        "geometric-median": lambda x: by_distance.GeometricMedian(
            tol=1e-6 * len(x[0]) ** 0.5, init="mean"
        ).aggregate(x),
        "arc+median": before_median(lambda x: steps.ARC(attackers(x))),
        "bucketing+median": before_median(
            lambda x: steps.Bucketing(2, perm=bucket_order(len(x)).tolist())
        ),
        "nnm+median": before_median(lambda x: steps.NearestNeighborMixing(attackers(x))),
    }
    own: dict[str, Reference] = {
        "multi-krum": _SPARING_NONE,
        "mean-around-median": lambda x: around_median(x, len(x) - attackers(x), _lower_median),
        "cge": RULE_REFERENCES["cge"],
        "median": _lower_median,
        **{f"{step}+median": then(STEPS[step], _lower_median) for step in STEPS},
    }
    return {
        rule: [Form(label, "peer", run, lambda rows: list(torch.from_numpy(rows)), own.get(rule))]
        for rule, run in runs.items()
    }


def _flower_forms(label: str) -> dict[str, list[Form]]:
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    from flwr.app import ArrayRecord, RecordDict
    from flwr.server.strategy import aggregate as legacy
    from flwr.serverapp.strategy.fedtrimmedavg import trim_mean
    from flwr.serverapp.strategy.multikrum import select_multikrum

    def on_results(run: Any) -> Form:
        return Form(
            f"{label}, server.strategy",
            "peer",
            lambda results: run(results)[0],
            lambda rows: [([row], 1) for row in rows],
        )

    def fraction(rows: Any) -> float:
        return (attackers(rows) + 0.25) / len(rows)

    def records(rows: Any) -> list[RecordDict]:
        return [RecordDict({"arrays": ArrayRecord([row])}) for row in rows]

    def current_krum(contents: list[RecordDict]) -> Any:
        chosen = select_multikrum(contents, attackers(contents), 1)[0]
        return chosen.array_records["arrays"].to_numpy_ndarrays()[0]

    current = f"{label}, serverapp"
    return {
        "fedavg": [on_results(legacy.aggregate)],
        "median": [on_results(legacy.aggregate_median)],
        "trimmed-mean": [
            on_results(lambda results: legacy.aggregate_trimmed_avg(results, fraction(results))),
            Form(current, "peer", lambda rows: trim_mean(np.stack(rows), fraction(rows)), list),
        ],
        "krum": [
            on_results(lambda results: legacy.aggregate_krum(results, attackers(results), 0)),
            Form(current, "peer", current_krum, records),
        ],
    }


PEERS = [
    ("ByzFL", "byzfl", _byzfl_forms, "pip install --no-deps byzfl"),
    ("ByzPy", "byzpy", _byzpy_forms, "pip install --no-deps byzpy"),
    ("Flower", "flwr", _flower_forms, "pip install flwr"),
]
