"""When the task's code fails or a model overflows: is it the task's fault, or which updates'?"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedserve.engine.optimise import optimise
from fedserve.engine.setup import Setup
from fedserve.engine.state import Contribution, EngineState
from fedserve.engine.verify import overflow
from fedserve.errors import TaskError
from fedserve.names import error_line
from fedserve.validation.faults import Fault

_MOST_CLEARED = 16  # each trial may be a pass over the validation data


@dataclass(frozen=True)
class Blame:
    task_error: TaskError | None = None
    culprits: dict[str, str] = field(default_factory=dict)
    """Client -> what its update does."""


def assign_blame(
    setup: Setup, before: EngineState, sent: Sequence[Contribution], overflowed: bool
) -> Blame:
    """Costs nothing unless something went wrong."""
    faults, task_error = [], None
    for fault in setup.validator.take_faults() if setup.validator else ():
        assert setup.validator
        if error := fault.on(setup.validator.set_state(before.model)):
            task_error = TaskError(
                f"{fault.what} fails on the last committed model, so the fault is the task's "
                f"and no site's: {error_line(error)}"
            )
            task_error.__cause__ = error
        else:
            faults.append(fault)
    culprits: dict[str, str] = {}
    if sent and (faults or overflowed):
        lengths = setup.backend.matrix([each.row for each in sent]).squared_norms
        for tried, row in enumerate(np.argsort(-lengths, kind="stable")):
            if tried - len(culprits) == _MOST_CLEARED:
                break
            if harm := _harm_alone(setup, before, sent[row], faults):
                culprits[sent[row].client_id] = f"on its own, {harm}"
    return Blame(task_error, culprits)


def _harm_alone(
    setup: Setup, before: EngineState, sent: Contribution, faults: Sequence[Fault]
) -> str | None:
    row, layout, xp = setup.backend.vector_of(sent.row), setup.layout, setup.backend.xp
    model = before.model.stepped(row, xp)
    step = optimise(setup.config.optimizer, before.moments, row, layout.parameter_count, xp)
    if harm := overflow(model, step.moments, xp):
        return harm
    model = model.with_integers(sent.integers, [spec for spec, _ in layout.integers])
    for fault in faults:
        assert setup.validator
        if error := fault.on(setup.validator.set_state(model)):
            return f"its update makes {fault.what} fail: {error_line(error)}"
    return None
