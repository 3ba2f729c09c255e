"""The log's summary of each round."""

import logging

from fedserve.history import RoundRecord
from fedserve.names import some_of

log = logging.getLogger("fedserve")

_FIELDS = ("status", "chosen", "validation_score", "estimated_attackers", "seconds")


def log_round(run: str, record: RoundRecord) -> None:
    parts = [f"round {record.number} {record.status}"]
    if record.status == "committed":
        used = sum(client.status == "accepted" for client in record.clients)
        parts.append(f"{record.chosen} on {used} update{'s' * (used != 1)}")
        if record.validation_score is not None:
            parts.append(f"validation {record.validation_score:.4f}")
    else:
        parts.append(str(record.reason))
    missing = [client.client_id for client in record.clients if client.status == "missing"]
    left_out = [c.client_id for c in record.clients if c.status == "accepted" and c.reason]
    for label, names in (("missing", missing), ("left out", left_out)):
        if names:
            parts.append(f"{label} {some_of(names)}")
    if record.withheld:
        parts.append(f"withheld {record.withheld}")
    parts += (f"unlearned the backdoor to class {target}" for target in record.repaired_classes)
    fields = {"round": record.number, **{key: getattr(record, key) for key in _FIELDS}}
    report = log.info if record.status == "committed" else log.warning
    report("%s: %s", parts[0], "; ".join(parts[1:]), extra={"run": run, "fields": fields})
    if record.alert:
        log.error("round %d: %s", record.number, record.alert, extra={"run": run})
