"""The log's summary of each round."""

from fedserve.history import RoundRecord
from fedserve.server.run import Run

_MAX_NAMED = 10


def log_round(run: Run, record: RoundRecord) -> None:
    parts = [f"round {record.number} {record.status}"]
    if record.status == "committed":
        used = sum(client.status == "accepted" for client in record.clients)
        parts.append(f"{record.chosen} on {used} update{'s' * (used != 1)}")
        if record.validation_score is not None:
            parts.append(f"validation {record.validation_score:.4f}")
    else:
        parts.append(str(record.reason))
    if missing := [client.client_id for client in record.clients if client.status == "missing"]:
        more = f" and {len(missing) - _MAX_NAMED} more" if len(missing) > _MAX_NAMED else ""
        parts.append(f"missing {', '.join(missing[:_MAX_NAMED])}{more}")
    report = run.log.info if record.status == "committed" else run.log.warning
    report("%s: %s", parts[0], "; ".join(parts[1:]))
    if record.alert:
        run.log.error("round %d: %s", record.number, record.alert)
