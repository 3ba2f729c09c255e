"""Reads the JSON files of the LEAF benchmark (Caldas et al., 2018)."""

import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from fedserve.errors import DataError


class User(NamedTuple):
    name: str
    inputs: list[Any]
    labels: list[int]


def part_of(name: PurePath) -> str | None:
    """`train` or `test`, where LEAF has divided the data."""
    for part in "train", "test":
        if name.parent.name.lower() == part or f"_{part}_" in name.name.lower():
            return part
    return None


def select(names: list[PurePath]) -> list[PurePath]:
    """LEAF keeps each stage of its pipeline in a folder of its own: only one stage may be read."""
    files = [name for name in names if name.suffix.lower() == ".json"]
    divided = [name for name in files if part_of(name)]
    return divided or [name for name in files if name.parent.name == "all_data"] or files


def read_users(name: PurePath, content: bytes, classes: int) -> Iterator[User]:
    try:
        document = json.loads(content)
        users = [
            User(str(user), document["user_data"][user]["x"], document["user_data"][user]["y"])
            for user in document["users"]
        ]
        sizes = [(len(user.inputs), len(user.labels)) for user in users]
        promised = list(document["num_samples"])
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is not valid JSON ({error})") from error
    except KeyError as error:
        raise DataError(f"{name} is not in LEAF's layout: it lacks {error}") from error
    except TypeError as error:
        raise DataError(f"{name} is not in LEAF's layout of users and user_data") from error
    if not len(promised) == len(users) == len({user.name for user in users}):
        raise DataError(f"{name} must list each user once, with one entry in num_samples")
    for user, size, count in zip(users, sizes, promised, strict=True):
        if size != (count, count):
            raise DataError(f"{name}: user {user.name!r} should have {count!r} of both x and y")
        if wrong := [label for label in user.labels if label not in range(classes)]:
            raise DataError(
                f"{name}: user {user.name!r} has the label {wrong[0]!r}, not 0 to {classes - 1}"
            )
        if count:
            yield user
