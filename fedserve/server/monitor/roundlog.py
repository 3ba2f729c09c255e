"""The log's summary of each round."""

import logging

from fedserve.history import RoundRecord
from fedserve.names import one_line, some_of

log = logging.getLogger("fedserve")

_FIELDS = ("status", "chosen", "validation_score", "estimated_attackers", "seconds", "metrics")


def log_round(run: str, record: RoundRecord) -> None:
    for each in record.changes:
        change = one_line(f"{each.key} from {each.before} to {each.after}")
        log.info("round %d: %s changed %s", record.number, each.by, change, extra={"run": run})
    parts = [f"round {record.number} {record.status}"]
    if record.status == "committed":
        used = sum(client.status == "accepted" for client in record.clients)
        parts.append(f"{record.chosen} on {used} update{'s' * (used != 1)}")
        if record.validation_score is not None:
            parts.append(f"validation {record.validation_score:.4f}")
    elif record.status == "evaluated":
        parts = [
            f"the final model, of round {record.evaluated_round}",
            f"evaluated by {len(record.clients)} sites",
        ]
    else:
        parts.append(str(record.reason))
    if record.epsilon is not None:
        parts.append(f"epsilon {record.epsilon:.4g}")
    if record.metrics:
        parts.append(some_of([f"{name} {value:.4g}" for name, value in record.metrics.items()], 4))
    missing = [client.client_id for client in record.clients if client.status == "missing"]
    left_out = [c.client_id for c in record.clients if c.status == "accepted" and c.is_incident]
    for label, names in (("missing", missing), ("left out", left_out)):
        if names:
            parts.append(f"{label} {some_of(names)}")
    if record.withheld:
        parts.append(f"withheld {record.withheld}")
    parts += (f"unlearned the backdoor to class {target}" for target in record.repaired_classes)
    fields = {"round": record.number, **{key: getattr(record, key) for key in _FIELDS}}
    report = log.warning if record.status == "abandoned" else log.info
    report("%s: %s", parts[0], "; ".join(parts[1:]), extra={"run": run, "fields": fields})
    if record.alert:
        log.error("round %d: %s", record.number, record.alert, extra={"run": run})
