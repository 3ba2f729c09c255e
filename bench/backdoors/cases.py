"""Which runs the benchmark makes."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from fedserve_lab.settings import Settings

VALIDATION_SIZES = (500, 5000)
SHARES = (0.1, 0.3, 0.5)
CORE_ATTACKS = ("patch", "blended", "distributed", "neurotoxin")
LONGEST = 60

_TASKS: dict[str, dict[str, Any]] = {
    "fashion": {"task": "fashion-mnist", "non_iid": 0.4, "local_epochs": 1, "rounds": 40},
    "photographs": {"task": "bench.backdoors.tasks:photographs", "non_iid": 0.4},
    "handwriting": {"task": "bench.backdoors.tasks:handwriting"},
    "tweets": {"task": "bench.backdoors.tasks:tweets", "rounds": 40, "clients": 30, "dirichlet": 3},
}
# Classes that no run aimed at while the defence was designed.
_TARGETS = {"fashion": (3, 7), "photographs": (3, 6, 8, 6), "handwriting": (3, 36), "tweets": (1,)}
# With the usual triggers, a tenth of Fashion-MNIST's sites reach under 30%.
_BOLDER = {"patch": {"size": 0.25}, "neurotoxin": {"size": 0.25}, "blended": {"opacity": 0.35}}


class Case(NamedTuple):
    name: str
    settings: Settings

    @property
    def undefended(self) -> Settings:
        return self.settings.model_copy(update={"rule_params": {"backdoors": False}})


def cases(seed: int, samples: Path | None) -> Iterator[Case]:
    def case(kind: str, task: str, attack: str, share: float, size: int, turn: int) -> Case:
        targets = _TARGETS[task]
        params = {"target": targets[turn % len(targets)], **_attack_params(attack, share, turn)}
        params |= _BOLDER.get(attack, {}) if task == "fashion" and share < 0.2 else {}
        given = {"rounds": LONGEST, **_TASKS[task], "attack_params": params}
        given |= {} if task == "fashion" else {"data_dir": samples}
        given |= {"rounds": LONGEST} if share < 0.2 else {}  # few attackers take longer
        settings = Settings(
            **given,
            attack=f"{attack}-backdoor",
            attack_fraction=share,
            validation_size=size,
            seed=seed,
            evaluate_every=0,
        )
        return Case(f"{kind}/{task}/{attack}-{share:.0%}/{size}", settings)

    for task in ("fashion", "photographs") if samples else ("fashion",):
        for turn, (attack, share) in enumerate(product(CORE_ATTACKS, SHARES)):
            for half, kind in enumerate(("core", "rest")):  # each half has both sizes
                yield case(kind, task, attack, share, VALIDATION_SIZES[(turn + half) % 2], turn)
    for attack in ("optimised", "evasive", "multi-target", "semantic"):
        yield case("hard", "fashion", attack, 0.3, 500, 0)
    if samples:
        yield case("hard", "tweets", "token", 0.3, 500, 0)
        for turn in range(2):
            yield case("hard", "handwriting", CORE_ATTACKS[turn], 0.3, 500, turn)


def _attack_params(attack: str, share: float, turn: int) -> dict[str, Any]:
    if attack == "semantic":
        return {"source": 7, "poison_share": 0.25}
    if attack == "token":
        return {}
    if attack == "distributed":  # the usual bars stay under 60% at 10% and 30%
        size = 0.4 if share < 0.2 else 0.3
        return {"place": (0, (1 + turn % 3) / 4), "size": size, "poison_share": 0.5}
    is_weak = share < 0.2 or attack == "multi-target"
    return {"variant": 200 + turn} | ({"poison_share": 0.5} if is_weak else {})
