"""What validation does differently on a card, as far as a CPU build of torch can show it."""

from contextlib import ExitStack, suppress
from operator import attrgetter

import numpy as np
import pytest
import torch
from torch import nn

from fedserve import seeding
from fedserve.errors import DeviceError
from fedserve.validation.exactness import exactly, without_cudnn
from tests.rules.federation import BACKEND, flat, make_task, validator_for

CARD, SOME = "cuda:0", np.arange(50)
HAS_NEWER_NAMES = hasattr(torch.backends, "fp32_precision")
PRECISIONS = [f"{each}.fp32_precision" for each in ("cudnn.conv", "cudnn.rnn", "cuda.matmul")]
TF32 = PRECISIONS if HAS_NEWER_NAMES else ["cudnn.allow_tf32", "cuda.matmul.allow_tf32"]
FAILURES = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging"),
    RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
]


def settings():
    found = {"mode": torch.get_deterministic_debug_mode()}
    for name in (*TF32, "cudnn.allow_tf32", "cudnn.deterministic", "cudnn.benchmark"):
        with suppress(RuntimeError):
            found[name] = attrgetter(name)(torch.backends)
    with suppress(RuntimeError):
        found["matmul"] = torch.get_float32_matmul_precision()
    return found


def is_exact(found):
    without_tf32 = all(found[name] in ("ieee", False) for name in TF32)
    is_repeatable = found["cudnn.deterministic"] and not found["cudnn.benchmark"]
    return without_tf32 and is_repeatable and found["mode"] > 0


def by_default(undo):
    pass


def by_older_names(undo):
    torch.set_float32_matmul_precision("medium")
    undo(torch.set_float32_matmul_precision, "highest")
    torch.backends.cudnn.benchmark = True
    undo(setattr, torch.backends.cudnn, "benchmark", False)


def by_newer_names(undo):
    if not HAS_NEWER_NAMES:
        pytest.skip("torch is older than 2.9")
    for owner, value in [(torch.backends.cuda.matmul, "tf32"), (torch.backends.cudnn.rnn, "ieee")]:
        undo(setattr, owner, "fp32_precision", owner.fp32_precision)
        owner.fp32_precision = value


def strictly(undo):
    torch.set_deterministic_debug_mode(2)
    undo(torch.set_deterministic_debug_mode, 0)


@pytest.mark.parametrize("choose", [by_default, by_older_names, by_newer_names, strictly])
def test_a_programs_own_settings_come_back(choose):
    with ExitStack() as stack:
        choose(stack.callback)
        before = settings()
        with pytest.raises(KeyError), exactly(CARD):
            inside = settings()
            raise KeyError
        assert is_exact(inside) and inside["mode"] == max(1, before["mode"])
        assert settings() == before


def test_two_runs_may_finish_in_the_order_that_they_began():
    before, first, second = settings(), ExitStack(), ExitStack()
    for run in (first, second):
        run.enter_context(exactly(CARD))
        run.enter_context(without_cudnn(CARD))
    with second:
        first.close()
        assert is_exact(settings()) and not torch.backends.cudnn.enabled
    assert settings() == before and torch.backends.cudnn.enabled


def test_an_operator_without_a_deterministic_kernel_still_runs():
    with exactly(CARD), pytest.warns(UserWarning, match="deterministic"):
        assert torch.zeros(2).put_(torch.tensor([1]), torch.ones(1)).tolist() == [0, 1]


def test_task_code_may_still_use_cudnns_flags():
    with exactly(CARD):
        with torch.backends.cudnn.flags(enabled=False):
            pass
        assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("device", [CARD, "cpu"])
def test_scores_and_gradients_meet_the_same_settings(monkeypatch, device):
    task, seen, before = make_task(), [], settings()
    validator, model = validator_for(task), flat(task)
    validator.replica.model.register_forward_hook(lambda *_: seen.append(settings()))
    monkeypatch.setattr(seeding, "_process_is_ours", False)  # there is no generator to borrow
    monkeypatch.setattr(BACKEND, "name", device)
    validator.score(model), validator.loss(model, SOME), validator.gradient(model, SOME)
    with validator.differentiating():
        seen.append(settings())
    assert len(seen) > 3 and not validator.take_faults()
    assert all(is_exact(each) if device == CARD else each == before for each in seen)


class Failing(nn.Module):
    error = None

    def forward(self, inputs):
        if self.error:
            raise self.error
        return inputs


def failing_task():
    task = make_task()
    task.model.append(Failing())
    return task


@pytest.mark.parametrize("error", FAILURES)
def test_a_failure_of_the_card_is_nobodys_fault(monkeypatch, error):
    task = failing_task()
    validator, model = validator_for(task), flat(task)
    inspector = validator.inspector()
    monkeypatch.setattr(Failing, "error", error)
    for work in (
        lambda: validator.score(model),
        lambda: validator.gradient(model, SOME),
        lambda: validator.train(model, SOME, 0),
        lambda: inspector.spreads(model, np.random.default_rng(0)),
        lambda: validator_for(task),
    ):
        with pytest.raises(DeviceError, match=f"^the GPU failed: {str(error)[:20]}.*$"):
            work()
    assert not validator.take_faults()


def test_a_failure_of_the_card_is_found_inside_another_error(monkeypatch):
    def copy(*_):
        raise FAILURES[0]

    task = make_task()
    validator, model = validator_for(task), flat(task)
    monkeypatch.setattr("fedserve.tensors.frameworks.torch_module.overwrite", copy)
    with pytest.raises(DeviceError, match="out of memory"):
        validator.score(model)


def test_any_other_runtime_error_is_still_a_fault(monkeypatch):
    task = failing_task()
    validator = validator_for(task)
    monkeypatch.setattr(Failing, "error", RuntimeError("expected a CUDA tensor"))
    assert validator.checked_score(flat(task)) is None and validator.take_faults()
