"""Builds an attack from its name."""

from fedserve import plugins
from fedserve.errors import ConfigError
from fedserve_lab.attacks.base import Attack
from fedserve_lab.settings import Failure

BUILT_IN = {
    "none": "fedserve_lab.attacks.base:Attack",
    "label-flip": "fedserve_lab.attacks.data_faults:LabelFlip",
    "noise": "fedserve_lab.attacks.data_faults:Noise",
    "delete": "fedserve_lab.attacks.data_faults:Delete",
    "unbalance": "fedserve_lab.attacks.data_faults:Unbalance",
    "overlap": "fedserve_lab.attacks.data_faults:Overlap",
    "random-update": "fedserve_lab.attacks.scaling:RandomUpdate",
    "sign-flip": "fedserve_lab.attacks.scaling:SignFlip",
    "small-update": "fedserve_lab.attacks.scaling:SmallUpdate",
    "backdoor": "fedserve_lab.attacks.backdoor:Backdoor",
    "stealth-backdoor": "fedserve_lab.attacks.backdoor:StealthBackdoor",
    "patch-backdoor": "fedserve_lab.attacks.unboosted:Patch",
    "blended-backdoor": "fedserve_lab.attacks.unboosted:Blended",
    "distributed-backdoor": "fedserve_lab.attacks.unboosted:Distributed",
    "multi-target-backdoor": "fedserve_lab.attacks.unboosted:SeveralTargets",
    "semantic-backdoor": "fedserve_lab.attacks.unboosted:Semantic",
    "token-backdoor": "fedserve_lab.attacks.unboosted:Token",
    "neurotoxin-backdoor": "fedserve_lab.attacks.adaptive:Neurotoxin",
    "optimised-backdoor": "fedserve_lab.attacks.adaptive:Optimised",
    "evasive-backdoor": "fedserve_lab.attacks.evasive:Evasive",
    "alie": "fedserve_lab.attacks.colluding:Alie",
    "ipm": "fedserve_lab.attacks.colluding:Ipm",
    "min-max": "fedserve_lab.attacks.colluding:MinMax",
    "min-sum": "fedserve_lab.attacks.colluding:MinSum",
    "fang-krum": "fedserve_lab.attacks.colluding:FangKrum",
    "fang-trim": "fedserve_lab.attacks.colluding:FangTrim",
}


def make_attack(failure: Failure) -> Attack:
    kind = plugins.load("attack", failure.attack, BUILT_IN)
    if not (isinstance(kind, type) and issubclass(kind, Attack)):
        raise ConfigError(
            f"attack {failure.attack!r} must be a subclass of fedserve_lab.attacks.Attack"
        )
    params = dict(failure.attack_params)
    if failure.attack_strength is not None:
        params["strength"] = failure.attack_strength
    given = plugins.arguments("attack", failure.attack, kind, params, {})
    return kind.parse(given, f"attack {failure.attack}")
