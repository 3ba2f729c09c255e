"""Opens a run's folder: creates it, or checks that it is still the same run."""

import json
from pathlib import Path
from typing import Any

from fedserve.config import RunConfig
from fedserve.errors import ConfigError, StateError
from fedserve.server.plan import Plan
from fedserve.store.directory import DATABASE
from fedserve.store.disk import Disk
from fedserve.store.writer import RunWriter
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState


def open_store(folder: Path, plan: Plan, model: Any, origin: str, disk: Disk) -> RunWriter:
    facts: dict[str, Any] = {"config": plan.config.model_dump(mode="json"), "origin": origin}
    if not (folder / DATABASE).exists():
        state = ModelState.of(model, plan.layout)
        if name := state.non_finite_tensor():
            raise ConfigError(
                f"the initial model's {name!r} holds NaN or infinity; "
                "if it is a constant, list it under `frozen`"
            )
        facts |= {"meaning": plan.meaning, "layout": plan.layout.to_json(), "state": "running"}
        blobs = {"model": state.to_arrays(), **({"frozen": state.frozen} if state.frozen else {})}
        return RunWriter.create(folder, facts, blobs, disk)
    with RunWriter(folder, disk) as store:
        if differences := _differences(store, plan):
            raise StateError(
                f"run {plan.config.name!r} in {folder} cannot resume with other settings: "
                f"{'; '.join(differences)}. Change them back, or use a new run name or state_dir"
            )
        store.set_facts(**facts)
    return RunWriter(folder, disk)


def _differences(store: RunWriter, plan: Plan) -> list[str]:
    # A setting that the stored run does not mention did not exist yet, and so had its default.
    stored = _flat(RunConfig().model_dump(mode="json")) | _flat(store.fact("meaning"))
    before = {key: value for key, value in stored.items() if key.split(".")[0] in plan.meaning}
    after = _flat(json.loads(json.dumps(plan.meaning)))
    for described, layout in (
        (before, Layout.from_json(store.fact("layout"))),
        (after, plan.layout),
    ):
        for spec in layout.specs:
            described[f"tensor {'='.join(spec.names)}"] = f"{spec.role} {spec.dtype}{spec.shape}"
    return [
        f"{key} was {before.get(key, 'absent')} and is now {after.get(key, 'absent')}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    ][:5]


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
