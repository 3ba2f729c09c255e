"""What the `rounds` suite asks of fedserve. Each target is a ratio within one run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from bench.jobs import MODEL_SIZE
from bench.results import Measurement, Target, by_setting, fastest
from bench.rounds.link import Link

CLIENTS = 10
SIZES = (MODEL_SIZE, 11_000_000)
SLOW_LINK, LONG_LINK = Link(100e6, 0.05), Link(500e6, 0.2)
LARGE_MODEL = 50_000_000  # 200 MB
SITE_MODEL_SIZES = 2.3
LINK_PERCENT = 80

_FEWER_BYTES = {"int8": 3.8, "int4": 7}


def _form(group: Sequence[Measurement], start: str) -> Measurement | None:
    return next((each for each in group if each.form.startswith(start)), None)


def round_targets(measurements: Sequence[Measurement]) -> Iterator[Target]:
    groups = by_setting(measurements)
    for setting, group in groups.items():
        if setting.n != CLIENTS or setting.d not in SIZES:
            continue
        label = f"{setting.case}, d = {setting.d:,}"
        ours, floor, peer = (fastest(group, role) for role in ("fedserve", "floor", "peer"))
        flower, int4 = _form(group, "Flower"), _form(group, "fedserve, int4")
        if (setting.case, setting.d) == (f"median, {SLOW_LINK}", SIZES[1]) and flower and int4:
            speed = flower.median / int4.median
            yield Target(f"{label}, int4: less wall time than {flower.form}", speed, "at least", 6)
        if not (ours and floor) or "Mbit/s" in setting.case:  # the rest are for loopback
            continue
        allowed = round((setting.n + 5) * 4 * setting.d / 1e6 + 100)
        memory = (ours.extra_bytes or 0) / 1e6
        yield Target(f"{label}: peak memory above idle", memory, "at most", allowed, " MB")
        if setting.case == "fedavg":
            continue
        is_standard = (setting.case, setting.d) == ("median", MODEL_SIZE)
        bound = 1.3 if is_standard else 2
        yield Target(f"{label}: CPU against {floor.form}", ours.cpu / floor.cpu, "at most", bound)
        if peer:
            yield Target(f"{label}: less CPU than {peer.form}", peer.cpu / ours.cpu, "at least", 5)
            speed = peer.median / ours.median
            yield Target(f"{label}: less wall time than {peer.form}", speed, "at least", 3)
        if plain := fastest(groups.get(replace(setting, case="fedavg"), ()), "fedserve"):
            slowdown = ours.median / plain.median
            yield Target(f"{label}: wall time against fedavg", slowdown, "at most", 1.15)
            yield Target(f"{label}: CPU against fedavg", ours.cpu / plain.cpu, "at most", 1.15)
        if is_standard and (int8 := _form(group, "fedserve, int8")):
            name = f"{label}, int8: CPU against {floor.form} in float32"
            yield Target(name, int8.cpu / floor.cpu, "at most", 1)
            if peer:
                name = f"{label}, int8: less CPU than {peer.form}"
                yield Target(name, peer.cpu / int8.cpu, "at least", 10)


def byte_targets(label: str, wire_bytes: Mapping[str, float]) -> Iterator[Target]:
    """`wire_bytes` has a round's, by form."""
    for transfer, bound in _FEWER_BYTES.items():
        if narrow := wire_bytes.get(f"fedserve, {transfer}"):
            name = f"{label}, {transfer}: fewer bytes than float32"
            yield Target(name, wire_bytes["fedserve"] / narrow, "at least", bound)
