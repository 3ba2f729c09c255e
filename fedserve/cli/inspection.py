"""`fedserve inspect`."""

import sys
from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedserve.cli.output import cell, print_json
from fedserve.cli.place import JsonFlag, Place, PlaceArgument, RunOption, locate
from fedserve.errors import CannotInspect, ConfigError, unknown_choice

if TYPE_CHECKING:
    from fedserve.config import RunConfig
    from fedserve.engine.inspection import Inspection
    from fedserve.tasks.task import Task
    from fedserve.tensors.state import ModelState

FOUND = 3
"""The exit status. 1 and 2 are those of errors."""


def inspect(
    where: PlaceArgument = None,
    run: RunOption = None,
    number: Annotated[
        int | None, typer.Option("--round", help="A kept round instead of the latest.")
    ] = None,
    model: Annotated[Path | None, typer.Option(help="An exported model instead.")] = None,
    task: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Instead of the run's task.")
    ] = None,
    repair: Annotated[
        Path | None, typer.Option(help="Where to write a repaired copy, if anything is found.")
    ] = None,
    pictures: Annotated[
        Path | None, typer.Option(help="A folder for a picture of each trigger.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Search a model for backdoors, more deeply than a round does. Exits with 3 if it finds any.

    Example: fedserve inspect fedserve.toml --round 40 --repair repaired.safetensors
    """
    from fedserve.engine.inspection import inspect_model
    from fedserve.files import check_writable
    from fedserve.kernels.devices import DeviceChoice
    from fedserve.store.export import refuse_inside, write_model
    from fedserve.tasks.registry import load_task

    if model and number is not None:
        raise ConfigError("give either --round or --model, not both")
    place = locate(where)
    if repair:
        check_writable(repair)
        refuse_inside(place.state_dir, repair)
        if model and repair.resolve() == model.resolve():
            raise ConfigError(f"--repair writes a copy; name another file than {model}")
    if pictures:
        pictures.mkdir(parents=True, exist_ok=True)
    sys.path.append(str(place.task_folder))
    config = _run_config(place, run, needs_none=bool(model and task))
    if not (name := task or config.task):
        raise ConfigError(f"run {config.name!r} names no task; give --task MODULE:FUNCTION")
    built = load_task(name, config.task_params if name == config.task else {}, config.seed)
    if config.weights and name == config.task:
        built = _as_started(built, config, place)
    subject, state = _model(built, config, place, model, number)
    device = DeviceChoice(config.device or (place.config.server.device if place.config else "auto"))
    try:
        result = device.attempt(
            lambda backend: inspect_model(built, state, backend, config.seed, repair is not None)
        )
    except CannotInspect as error:
        raise CannotInspect(f"cannot search {subject} for backdoors: {error}") from error

    if repair and result.repaired:
        targets = ",".join(str(finding.target) for finding in result.findings)
        write_model(result.repaired, repair, {"fedserve_repaired_classes": targets})
    for finding in result.findings if pictures else ():
        if pictures and finding.picture:
            (pictures / f"class-{finding.target}.png").write_bytes(finding.picture)
    if as_json:
        print_json(_report(subject, result, repair))
    else:
        typer.echo("\n".join(_lines(subject, result, repair)))
    raise typer.Exit(FOUND if result.findings else 0)


def _run_config(place: Place, name: str | None, needs_none: bool) -> "RunConfig":
    """The config file's, where the data is now; else as the run was last started."""
    from fedserve.config import RunConfig
    from fedserve.store.directory import find_run, run_names
    from fedserve.store.reader import RunReader

    listed = {run.name: run for run in place.config.run} if place.config else {}
    known = sorted({*listed, *run_names(place.state_dir)})
    if needs_none and not known:
        return RunConfig()
    if name is None and len(known) > 1:
        raise ConfigError(f"there are several runs; pick one with --run: {', '.join(known)}")
    if name is not None and name not in known:
        raise unknown_choice("run", name, known)
    if chosen := listed.get(name or next(iter(known), "")):
        return chosen
    with RunReader(find_run(place.state_dir, name)) as stored:
        return RunConfig.parse(stored.fact("config"))


def _as_started(task: "Task", config: "RunConfig", place: Place) -> "Task":
    """With the weights of its warm start, whose file may since have been replaced."""
    from fedserve.runs.initial import initial, warm_started
    from fedserve.store.directory import run_folder, run_names
    from fedserve.store.reader import RunReader

    if config.name in run_names(place.state_dir):
        with RunReader(run_folder(place.state_dir, config.name)) as stored:
            if 0 in stored.kept_rounds():
                return warm_started(task, config, stored.kept_model(0)[1].tensors())
    return initial(config, task, None).task


def _model(
    task: "Task", config: "RunConfig", place: Place, file: Path | None, number: int | None
) -> tuple[str, "ModelState"]:
    from fedserve.engine.setup import layout_of
    from fedserve.store.directory import find_run
    from fedserve.store.reader import RunReader
    from fedserve.tensors.files import load_weights
    from fedserve.tensors.state import ModelState
    from fedserve.validation.copying import private_copy

    copy = private_copy(task.model)
    if file:
        load_weights(copy, file, config.local)
    else:
        with RunReader(find_run(place.state_dir, config.name)) as stored:
            number, kept = stored.kept_model(number)
        load_weights(copy, kept.tensors(), config.local)
    return str(file or f"the model of round {number}"), ModelState.of(copy, layout_of(task, config))


def _report(subject: str, result: "Inspection", repair: Path | None) -> dict[str, Any]:
    backdoors = [
        {**vars(each), "picture": each.picture and b64encode(each.picture).decode()}
        for each in result.findings
    ]
    repaired = {
        "file": str(repair),
        "score": result.score_after_repair,
        "remaining": result.remaining,
    }
    return {
        "version": 1,
        "model": subject,
        "score": result.score,
        "plainness": list(result.plainness.values()),
        "backdoors": backdoors,
        "repaired": repaired if result.repaired else None,
    }


def _lines(subject: str, result: "Inspection", repair: Path | None) -> Iterator[str]:
    searched = f"{len(result.plainness)} classes searched"
    yield f"{subject}: {searched}, validation score {cell(result.score)}"
    for each in result.findings:
        yield f"BACKDOOR to class {each.target}, plainness {result.plainness[each.target]:.2f}"
        yield f"  its trigger is {each.trigger}"
        after = f", {each.rate_after_repair:.0%} after repair" if result.repaired else ""
        yield (
            f"  other classes' examples that get class {each.target}: "
            f"{each.rate_without:.0%} without a trigger, {each.rate:.0%} with one{after}"
        )
    if not result.findings:
        least = min(result.plainness, key=result.plainness.__getitem__)
        yield (
            f"no backdoor found; the least plain class is {least}, at "
            f"{result.plainness[least]:.2f} where 1 is ordinary. This proves nothing"
        )
    if result.repaired:
        score = cell(result.score_after_repair)
        yield f"wrote a repaired copy to {repair}, validation score {score}"
        yield from (
            f"WARNING: class {target} still stands out in it" for target in result.remaining
        )
    elif repair:
        yield f"{repair} was not written"
