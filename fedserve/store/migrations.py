"""Older formats. Readers see them as the current one, and the first write makes them so."""

import re
from typing import Any

from fedserve.config import RunConfig
from fedserve.store.database import FORMAT_VERSION, RECEIPTS_TABLE, Database
from fedserve.tensors.named import plain_names
from fedserve.tensors.state import Arrays

_OPACUS = re.compile(r"(^|(?<=^float64/))(_?module\.)+")

ADDED_FACTS = {
    "steering": '{"overrides": {}}',
    "changes": "[]",
    "scores": "{}",
    "seeded_noise": "false",
}
"""As JSON, what a run has that has never written them."""


def whole_settings(config: dict[str, Any], meaning: dict[str, Any]) -> dict[str, Any]:
    """`meaning` once held only what could not change. A setting that neither has is a later one."""
    defaults = RunConfig().model_dump(mode="json")
    settings = defaults | config | meaning
    settings["optimizer"] = defaults["optimizer"] | settings["optimizer"]
    if "rounds" not in meaning:
        settings["rule_params"] = config["rule_params"] | meaning["rule_params"]
    return settings


def upgraded_fact(key: str, value: Any, version: int) -> Any:
    if version == 1 and key == "progress":
        return {"answers": [], "held": {}, **value}
    if version == 1 and key == "meaning" and value["rule_params"].get("f") is None:
        f = (value["buffer_size"] or value["clients_per_round"]) // 5  # the default, unrecorded
        return {**value, "rule_params": {**value["rule_params"], "f": f}}
    if version == 1 and key == "layout":  # whose names could still have Opacus's prefix
        plain = iter(plain_names(name for row in value for name in (row["name"], *row["aliases"])))
        return [
            {**row, "name": next(plain), "aliases": [next(plain) for _ in row["aliases"]]}
            for row in value
        ]
    return value


def by_current_names(arrays: Arrays) -> Arrays:
    """Files never change, so those of format 1 keep that prefix."""
    return {**{_OPACUS.sub("", name): x for name, x in arrays.items()}, **arrays}


def migrate(database: Database) -> None:
    """Within the caller's transaction."""
    facts = database.select("facts", "")
    database.put_facts({key: upgraded_fact(key, value, database.version) for key, value in facts})
    database.run(RECEIPTS_TABLE)
    database.run(f"PRAGMA user_version = {FORMAT_VERSION}")
