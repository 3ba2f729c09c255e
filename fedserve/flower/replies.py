"""Checks what Flower's nodes send back."""

import math
from collections import defaultdict
from collections.abc import Iterable

from flwr.app import Message, RecordDict

from fedserve.config import Limits
from fedserve.engine.setup import Setup
from fedserve.engine.state import Contribution
from fedserve.errors import UpdateRefused
from fedserve.names import one_line
from fedserve.tensors.difference import float_difference, integer_values
from fedserve.tensors.named import named_tensors
from fedserve.tensors.state import Arrays

_MAX_EXAMPLES = Limits().max_examples


def _examples(reply: Message, key: str) -> int:
    if reply.has_error():
        raise UpdateRefused(f"it replied with an error: {one_line(reply.error.reason or '')}")
    counts = [record.get(key) for record in reply.content.metric_records.values()]
    if len(counts) != 1 or not isinstance(count := counts[0], int | float):
        raise UpdateRefused(f"the reply needs one MetricRecord, with {key!r} in it")
    if not 1 <= count <= _MAX_EXAMPLES:
        raise UpdateRefused(f"{key} is {count}, but must be from 1 to {_MAX_EXAMPLES}")
    return int(count)


def read_update(reply: Message, key: str, start: Arrays, setup: Setup) -> Contribution:
    examples = _examples(reply, key)
    records = list(reply.content.array_records.values())
    if len(records) != 1:
        raise UpdateRefused(f"the reply has {len(records)} ArrayRecords instead of one")
    try:
        model = named_tensors({name: array.numpy() for name, array in records[0].items()})
    except Exception as error:  # NumPy's parser fails in many ways on hostile bytes
        raise UpdateRefused(f"its arrays cannot be read: {one_line(str(error))}") from error
    row = setup.backend.from_host(float_difference(model, start, setup.layout))
    integers = integer_values(model, setup.layout)
    setup.layout.check_values(setup.backend.first_non_finite(row), integers)
    return Contribution(str(reply.metadata.src_node_id), row, integers, examples)


def usable_metrics(replies: Iterable[Message], key: str) -> list[RecordDict]:
    """The largest group of replies that report the same metrics, all finite."""
    groups = defaultdict(list)
    for reply in replies:
        try:
            _examples(reply, key)
        except UpdateRefused:
            continue
        (metrics,) = reply.content.metric_records.values()
        lists = {name: v if isinstance(v, list) else [v] for name, v in metrics.items()}
        if all(math.isfinite(value) for values in lists.values() for value in values):
            form = {(name, len(lists[name]), isinstance(metrics[name], list)) for name in metrics}
            groups[frozenset(form)].append(reply.content)
    return max(groups.values(), key=len, default=[])
