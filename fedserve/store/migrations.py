"""Older formats. Readers see them as the current one, and the first write makes them so."""

from typing import Any

from fedserve.store.database import FORMAT_VERSION, RECEIPTS_TABLE, Database


def upgraded_fact(key: str, value: Any, version: int) -> Any:
    if version == 1 and key == "progress":
        return {"answers": [], "held": {}, **value}
    if version == 1 and key == "meaning" and value["rule_params"].get("f") is None:
        f = (value["buffer_size"] or value["clients_per_round"]) // 5  # the default, unrecorded
        return {**value, "rule_params": {**value["rule_params"], "f": f}}
    return value


def migrate(database: Database) -> None:
    """Within the caller's transaction."""
    facts = database.select("facts", "")
    database.put_facts({key: upgraded_fact(key, value, database.version) for key, value in facts})
    database.run(RECEIPTS_TABLE)
    database.run(f"PRAGMA user_version = {FORMAT_VERSION}")
