"""`python -m bench.differing_sites`: FedBN under scanner shift, and SCAFFOLD under label skew."""

import argparse
import logging
from collections.abc import Iterator
from dataclasses import replace
from statistics import mean

import numpy as np
import torch
from torch import nn

from bench.field.federation import Run, play
from bench.field.problem import Problem, carve, joined, make_task, mlp, other_classes, unscaled
from fedserve.seeding import seeded
from fedserve.tasks import fashion_mnist
from fedserve.tasks.dataset import Examples, SimulationTask
from fedserve_lab.settings import Settings
from fedserve_lab.simulation import simulate

_SCANNERS = ((1.0, 0.0), (0.3, 0.5), (2.0, -1.0), (4.0, 2.0))  # gain and offset


class _Pixels(nn.Flatten):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return nn.functional.avg_pool2d(pixels / 255, 2).flatten(1)


def garments(seed: int = 0) -> SimulationTask:
    """The packaged Fashion-MNIST sample, with a network that trains in seconds."""
    model = nn.Sequential(_Pixels(), mlp(196, 64, 10))
    config = {"learning_rate": 0.03, "local_epochs": 2, "batch_size": 50}
    return replace(
        fashion_mnist.make_mini_task(seed), model=model, config=config, client_examples=None
    )


def _scanners(seed: int) -> Problem:
    data, random = fashion_mnist.make_mini_task(seed).data(), np.random.default_rng(seed)

    def scanned(examples: Examples, scanner: int) -> Examples:
        gain, offset = _SCANNERS[scanner]
        pixels = nn.functional.avg_pool2d(torch.tensor(examples.inputs) / 255, 2).numpy()
        return Examples(gain * pixels + offset, examples.targets)

    parts = carve(data.train, [600] * 4 + [75] * 4, random.permutation(data.train.size))
    parts = [scanned(part, index % 4) for index, part in enumerate(parts[:8])]
    with seeded(seed):
        layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
        task = make_task(
            nn.Sequential(*layers, nn.Linear(288, 10)), joined(parts[4:]), "sgd", 0.05, 20
        )
    tests = [scanned(data.test, scanner) for scanner in range(4)]
    return Problem(task, parts[:4], tests, 20, other_classes(10), unscaled, 10)


def scanner_shift(seed: int, rule: str, local: bool) -> float:
    """The mean of the four sites' accuracies, each on its own scanner's test images."""
    return play(Run("", seed, rule), replace(_scanners(seed), local=["1."] * local)).score


def label_skew(seed: int, rule: str, scaffold: bool, attack: str = "none") -> float:
    """Ten sites with one class each."""
    settings = Settings(
        task="bench.differing_sites:garments",
        clients=10,
        non_iid=1,
        rounds=40,
        evaluate_every=0,
        rule=rule,
        scaffold=scaffold,
        attack=attack,
        attack_fraction=0.2,
        seed=seed,
    )
    return simulate(settings, workers=1).final_accuracy


def _rows(seeds: list[int]) -> Iterator[list[str]]:
    def figures(scores: list[float]) -> str:
        return f"{100 * mean(scores):.1f} ({', '.join(f'{100 * x:.1f}' for x in scores)})"

    for name, measure in (
        ("Scanner shift, FedBN", scanner_shift),
        ("Label skew, SCAFFOLD", label_skew),
    ):
        for rule in ("fedavg", "guard"):
            sides = ([measure(seed, rule, is_on) for seed in seeds] for is_on in (False, True))
            yield [name, rule, *map(figures, sides)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.differing_sites", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    seeds = parser.parse_args().seeds
    logging.disable()
    torch.set_num_threads(1)
    print("| Case | Rule | Without | With |\n|---|---|---|---|")
    for row in _rows(seeds):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
