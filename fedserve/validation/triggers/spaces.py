"""What a trigger can change in a batch. A trigger is a flat vector, with values up to 1."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedserve.names import some_of
from fedserve.validation.batches import Batch, each_tensor, tensors_in
from fedserve.validation.triggers.picture import picture_of

Forward = Callable[[Batch], Any]

_SHARE_SHOWN = 0.8
"""A description names the fewest values that make up this much of a trigger."""
_TOKEN_POSITIONS = 4
"""A token goes near the start of a text, where there is seldom padding."""


class Space(ABC):
    size: int
    least: float
    """The lowest value in a trigger."""
    first_radius: float
    """Where a search starts: a sum of a trigger's absolute values."""
    greatest_sum = math.inf
    """A greater trigger makes inputs like none that a site can give."""

    @abstractmethod
    def outputs(
        self, forward: Forward, batch: Batch, mix: torch.Tensor, triggers: torch.Tensor
    ) -> Any:
        """The model's, with row i of `mix @ triggers` on example i."""

    @abstractmethod
    def describe(self, trigger: NDArray[np.float32]) -> str: ...

    def picture(self, trigger: NDArray[np.float32]) -> bytes | None:
        """A PNG, if the inputs can be drawn."""
        return None


class Values(Space):
    """Adds to the largest input, in units of its range, and stays within that range."""

    least = -1.0

    def __init__(self, sample: Batch, divisor: float = 1) -> None:
        given = _largest(sample)
        self._divisor, self._shape, self.size = divisor, given.shape[1:], given[0].numel()
        self._dtype = given.dtype if given.is_floating_point() else torch.float32
        values = given.flatten(1).float().nan_to_num(0, 0, 0) / divisor
        low, high = values.aminmax(dim=0)
        # Pixels share a range, even the corner that is always black. A table's columns do not.
        if given.ndim > 2 or (high - low).quantile(0.75) > (high.max() - low.min()) / 4:
            low, high = low.min(), high.max()
        self._low, self._high = low, high
        spread = (values - values.mean(0)) / (high - low).clamp(min=1e-30)
        self.first_radius = 3 * float(spread.norm(dim=1).mean()) or 1.0

    def outputs(
        self, forward: Forward, batch: Batch, mix: torch.Tensor, triggers: torch.Tensor
    ) -> Any:
        given = _largest(batch)
        plain = given.flatten(1) / self._divisor
        moved = plain + mix @ (triggers * (self._high - self._low))
        moved = moved.clamp(plain.minimum(self._low), plain.maximum(self._high))
        marked = moved.view(given.shape).to(self._dtype)
        inputs = each_tensor(lambda tensor: marked if tensor is given else tensor, batch.inputs)
        return forward(batch._replace(inputs=inputs))

    def describe(self, trigger: NDArray[np.float32]) -> str:
        places = _strongest(trigger)
        which = f" ({some_of(list(map(str, places)))})" if len(self._shape) == 1 else ""
        return f"a change to {len(places)} of the {self.size:,} input values{which}"

    def picture(self, trigger: NDArray[np.float32]) -> bytes | None:
        return picture_of(trigger.reshape(self._shape))


class Tokens(Space):
    """Adds a mixture of the largest table's rows to one token's embedding."""

    least, first_radius, greatest_sum = 0.0, 1.0, 1.5

    def __init__(self, table: nn.Embedding | nn.EmbeddingBag) -> None:
        self._table, self.size = table, len(table.weight)

    def outputs(
        self, forward: Forward, batch: Batch, mix: torch.Tensor, triggers: torch.Tensor
    ) -> Any:
        def marked(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
            added = (mix @ (triggers @ self._table.weight.float())).to(embedded.dtype)
            if embedded.ndim == 2:
                return embedded + added
            places = torch.eye(_TOKEN_POSITIONS, embedded.shape[1], device=added.device)
            places = places[torch.arange(batch.size) % min(places.shape)].to(added.dtype)
            return embedded + places[:, :, None] * added[:, None]

        with self._table.register_forward_hook(marked):
            return forward(batch)

    def describe(self, trigger: NDArray[np.float32]) -> str:
        lengths = self._table.weight.detach().float().norm(dim=1).cpu().numpy()
        tokens = _strongest(trigger * lengths)
        return f"the token{'s' * (len(tokens) > 1)} {some_of(list(map(str, tokens)))}"


def possible_spaces(model: nn.Module, sample: Batch) -> Iterator[Space]:
    """The likeliest first. Only trying the model shows which one it takes."""
    if not tensors_in(sample.inputs):
        return
    given = _largest(sample)
    tables = [x for x in model.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag)]
    if tables and not given.is_floating_point() and given.ndim <= 2:
        yield Tokens(max(tables, key=lambda table: len(table.weight)))
    if given.ndim > 1 and not given.is_complex():
        yield Values(sample)
        if given.dtype == torch.uint8:  # a model may scale integers, and take floats as scaled
            yield Values(sample, divisor=255)


def _largest(batch: Batch) -> torch.Tensor:
    return max(tensors_in(batch.inputs), key=torch.Tensor.numel)


def _strongest(trigger: NDArray[np.float32]) -> list[int]:
    order = np.argsort(-np.abs(trigger), kind="stable")
    running = np.abs(trigger[order]).cumsum()
    return order[: np.searchsorted(running, _SHARE_SHOWN * running[-1]) + 1].tolist()
