"""Ways to deal a data set's rows to clients."""

from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.tasks.dataset import Rows

_DIRICHLET_DRAWS = 100
_DIRICHLET_MIN_ROWS = 10


def at_random(total: int, clients: int, rng: Generator) -> list[Rows]:
    return np.array_split(rng.permutation(total), clients)


def by_degree(
    targets: NDArray[Any], classes: int, clients: int, degree: float, rng: Generator
) -> list[Rows]:
    """Each client gets a chunk of round((1 - degree)(classes - 1) + 1) different classes."""
    per_client = round((1 - degree) * (classes - 1) + 1)
    per_class, remainder = divmod(per_client * clients, classes)
    if remainder:
        raise ConfigError(
            f"non_iid {degree} gives each of {clients} clients {per_client} classes, which "
            f"{classes} classes cannot supply equally; use a multiple of "
            f"{classes // np.gcd(classes, per_client)} clients, or dirichlet"
        )
    chunks = [np.array_split(rows, per_class) for rows in _shuffled_classes(targets, classes, rng)]
    shards = []
    while len(available := [label for label in range(classes) if chunks[label]]) >= per_client:
        drawn = rng.choice(available, per_client, replace=False)
        shards.append(np.concatenate([chunks[label].pop() for label in drawn]))
    leftover = [chunk for class_chunks in chunks for chunk in class_chunks]
    for dealt in rng.permutation(len(leftover)).reshape(-1, per_client):
        shards.append(np.concatenate([leftover[index] for index in dealt]))
    return [shards[index] for index in rng.permutation(clients)]


def by_dirichlet(
    targets: NDArray[Any], classes: int, clients: int, concentration: float, rng: Generator
) -> list[Rows]:
    """Each class is shared out in proportions drawn from a symmetric Dirichlet distribution."""
    class_rows = _shuffled_classes(targets, classes, rng)
    counts = np.array([[len(rows)] for rows in class_rows])
    for _ in range(_DIRICHLET_DRAWS):
        shares = rng.dirichlet(np.full(clients, concentration), size=classes)
        cuts = (shares.cumsum(axis=1)[:, :-1] * counts).astype(np.intp)
        sizes = np.diff(cuts, prepend=0, append=counts).sum(axis=0)
        if sizes.min() >= _DIRICHLET_MIN_ROWS:
            pieces = [np.split(rows, at) for rows, at in zip(class_rows, cuts, strict=True)]
            return [np.concatenate(shard) for shard in zip(*pieces, strict=True)]
    raise ConfigError(
        f"dirichlet {concentration} left one of {clients} clients under {_DIRICHLET_MIN_ROWS} "
        f"examples in each of {_DIRICHLET_DRAWS} draws; use fewer clients or a higher value"
    )


def thinned(shards: list[Rows], ratio: float, rng: Generator) -> list[Rows]:
    """Keeps from all to 1/ratio of each shard, in geometric steps and in random order."""
    kept = rng.permutation(np.geomspace(1, 1 / ratio, len(shards)))
    return [
        rng.choice(rows, round(share * len(rows)), replace=False)
        for rows, share in zip(shards, kept, strict=True)
    ]


def _shuffled_classes(targets: NDArray[Any], classes: int, rng: Generator) -> list[Rows]:
    return [rng.permutation(np.flatnonzero(targets == label)) for label in range(classes)]
