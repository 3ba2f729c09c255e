"""What stands in, on the server, for the tensors that each site keeps to itself."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from fedserve.tasks.task import Task
from fedserve.tensors.arrays import memory_of
from fedserve.tensors.frameworks import is_torch_module
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import named_tensors


def local_tensors(model: Any, layout: Layout) -> dict[str, Any]:
    tensors = named_tensors(model) if layout.local else {}
    return {name: tensor for name, tensor in tensors.items() if layout.is_local(name)}


def personal_tensors(task: Task, layout: Layout) -> list[str]:
    """Local tensors for which nothing can stand in, such as a head that only the sites train.

    A normalisation layer works with its initial scale, and statistics from the validation data.
    """
    normalising = set()
    if layout.local and is_torch_module(task.model) and task.validation is not None:
        norms = [part for part in task.model.modules() if "Norm" in type(part).__name__]
        normalising = {memory_of(x) for norm in norms for x in norm.state_dict().values()}
    local = local_tensors(task.model, layout)
    return [name for name, tensor in local.items() if memory_of(tensor) not in normalising]


def estimate_statistics(
    norms: Sequence[Any], batches: Iterable[Any], forward: Callable[[Any], Any]
) -> None:
    """Sets these BatchNorm layers' running statistics to their means over the batches."""
    with ExitStack() as restore:
        for norm in norms:
            restore.callback(vars(norm).update, momentum=norm.momentum, training=False)
        for number, batch in enumerate(batches, start=1):
            for norm in norms:
                norm.momentum, norm.training = 1 / number, True
            forward(batch)
