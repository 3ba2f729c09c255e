"""What a run that is started from afar may name: no code or file beyond the server's config.

Any text among a task's or a rule's parameters could be a path or an import, so all of it is
checked, whatever its key.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedserve import plugins
from fedserve.config import SQLITE, Config, RunConfig, TrackingConfig
from fedserve.errors import ConfigError
from fedserve.rules import registry as rules
from fedserve.tasks import registry as tasks


def check_allowed(run: RunConfig, config: Config) -> None:
    own, folders = config.run, config.server.allowed_paths
    task_names = {*plugins.installed("task", tasks.BUILT_IN), *config.server.allowed_tasks}
    task_names.update(other.task for other in own if other.task)
    if run.task and run.task not in task_names:
        raise ConfigError(
            f"task {run.task[:128]!r} is not allowed here; add it to the server's allowed_tasks, "
            f"or pick one of: {', '.join(sorted(task_names))}"
        )
    rule_names = {*plugins.installed("rule", rules.BUILT_IN), *(o.rule for o in own if o.rule)}
    if run.rule and run.rule not in rule_names:
        raise ConfigError(
            f"rule {run.rule[:128]!r} is not installed on the server or named in its config; "
            f"pick one of: {', '.join(sorted(rule_names))}"
        )
    used = {text for other in own if other.rule == run.rule for text in _texts(other.rule_params)}
    for key, text in _texts(run.rule_params):
        if text not in rule_names and (key, text) not in used:
            raise ConfigError(
                f"rule_params.{key}: {text[:128]!r} is neither an installed rule nor a value "
                "that the server's config uses there"
            )
    used = {text for other in own if other.task == run.task for text in _texts(other.task_params)}
    for key, text in _texts(run.task_params):
        if (key, text) not in used and not _lies_within(Path(text), folders):
            raise _outside(f"task_params.{key}", text)
    served = [other.weights for other in own if other.weights]
    if (
        run.weights
        and run.weights not in served
        and not _lies_within(run.weights, [*folders, *served])
    ):
        raise _outside("weights", str(run.weights))
    _check_tracking(run.tracking, [other.tracking for other in own], folders)


def _check_tracking(wanted: TrackingConfig, own: list[TrackingConfig], folders: list[Path]) -> None:
    """Else an operator could have the server write anywhere, or call any host."""
    served = [each.tensorboard for each in own if each.tensorboard]
    if (
        wanted.tensorboard
        and wanted.tensorboard not in served
        and not _lies_within(wanted.tensorboard, folders)
    ):
        raise _outside("tracking.tensorboard", str(wanted.tensorboard))
    if (uri := wanted.mlflow) and uri not in [each.mlflow for each in own]:
        path = uri.removeprefix(SQLITE)
        if {"?", "%"} & set(path) or not _lies_within(Path(path), folders):
            raise _outside("tracking.mlflow", uri)


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text with its top-level key. A nested key counts as text unless it is a plain word."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            if key and not name.isidentifier():
                yield key, name
            yield from _texts(item, key or name)


def _lies_within(path: Path, allowed: list[Path]) -> bool:
    try:
        return path.is_absolute() and any(
            path.resolve().is_relative_to(folder.resolve()) for folder in allowed
        )
    except (ValueError, OSError, RuntimeError):  # a NUL, too long a name, a loop of links
        return False


def _outside(key: str, text: str) -> ConfigError:
    return ConfigError(
        f"{key}: {text[:200]!r} is neither a value that the server's config uses there "
        "nor an absolute path within its allowed_paths"
    )
