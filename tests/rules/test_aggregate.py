"""What `fedserve.aggregate` takes, gives back and refuses."""

import doctest
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fedserve.rules.aggregate
from fedserve import ConfigError, aggregate
from fedserve.errors import NonFiniteRow
from fedserve.rules.base import Outcome, Rule
from fedserve.rules.registry import BUILT_IN

ROWS = np.random.default_rng(0).standard_normal((7, 40), np.float32)
OWN_RULE = "tests.rules.test_aggregate:Pick"
RULES = [*sorted(BUILT_IN.keys() - {"ensemble", "guard", "fltrust", "screen-each"}), OWN_RULE]


class Pick(Rule):
    def __init__(self, *, f, offset=0):
        self.row = f + offset

    def aggregate(self, updates, context):
        return Outcome(updates.rows[self.row], self.name)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
def test_numpy_keeps_its_type(dtype):
    rows = ROWS.astype(dtype)
    result = aggregate(rows)
    assert result.dtype == dtype
    assert_array_equal(result.astype(float), np.median(rows.astype(float), axis=0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("pack", [lambda rows: rows, list])
def test_torch_keeps_its_type(dtype, pack):
    rows = torch.tensor(ROWS, dtype=dtype, requires_grad=True)
    result = aggregate(pack(rows))
    assert result.dtype == dtype
    assert torch.equal(result, rows.median(dim=0).values)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("rule", ["median", "fedavg", "trimmed-mean", "multi-krum"])
def test_the_order_of_rows_of_several_types_changes_nothing(kind, rule):
    rows = [kind(np.float16([1, 2])), *(np.float32([1e5 + i, 3 - i * i]) for i in range(10))]
    results = [aggregate(rows[shift:] + rows[:shift], rule) for shift in (0, 1, 5)]
    expected = aggregate(np.float32([np.asarray(row) for row in rows]), rule)
    for result in results:
        assert type(result) is type(rows[0])
        assert_array_equal(np.asarray(result), expected, strict=True)


@pytest.mark.parametrize("pack", [np.array, lambda rows: rows, lambda r: torch.tensor(np.array(r))])
@pytest.mark.parametrize("rule", ["median", "fedavg", "trimmed-mean", "geometric-median"])
def test_float64_keeps_differences_that_float32_would_lose(pack, rule):
    result = aggregate(pack([[1e9 + 1], [1e9 + 2], [1e9 + 3]]), rule)
    assert_allclose(np.asarray(result) - 1e9, [2], atol=1e-6)


@pytest.mark.parametrize("nnm", [False, True])
@pytest.mark.parametrize("rule", ["median", "trimmed-mean", "krum", "multi-krum", "bulyan"])
def test_a_large_offset_and_a_larger_outlier_leave_float64_results_as_they_were(rule, nnm):
    rows = np.vstack([ROWS.astype(float), np.full(40, 1e30)])
    offset = np.linspace(-1e9, 1e9, 40)
    expected = aggregate(rows.astype(np.float32), rule, nnm=nnm)
    assert_allclose(aggregate(rows + offset, rule, nnm=nnm) - offset, expected, atol=1e-4)


@pytest.mark.parametrize("rule", RULES)
def test_float64_agrees_with_float32_and_names_bad_rows(rule):
    rows, memory = ROWS.astype(float), {}
    assert_allclose(aggregate(rows, rule, memory=memory), aggregate(ROWS, rule), atol=1e-5)
    assert aggregate(ROWS, rule, memory=memory).dtype == np.float32
    rows[4, 9] = np.nan
    with pytest.raises(NonFiniteRow, match="row 4 "):
        aggregate(rows, rule)


@pytest.mark.parametrize("params", [{}, {"arc": True, "nnm": True}])
@pytest.mark.parametrize("rule", RULES)
def test_halves_and_column_major_rows_give_what_a_float32_copy_does(rule, params):
    for rows in ROWS.astype(np.float16), ROWS.astype(ml_dtypes.bfloat16), np.asfortranarray(ROWS):
        expected = aggregate(rows.astype(np.float32, order="C"), rule, **params).astype(rows.dtype)
        assert aggregate(rows, rule, **params).tobytes() == expected.tobytes()


def test_the_default_f_is_never_zero():
    rows = [[1], [1], [1], [1000]]
    assert aggregate(rows, "trimmed-mean").tolist() == [1]
    assert aggregate(rows, "trimmed-mean", f=0).tolist() == [250.75]
    for rule in ("krum", "multi-krum", "bulyan"):
        with pytest.raises(ConfigError, match="with f = 1 needs at least"):
            aggregate(rows, rule)


def test_integers_give_floats():
    assert aggregate([[1], [2]]).tolist() == [1.5]
    assert aggregate(np.array([[1], [2]])).tolist() == [1.5]
    assert aggregate(torch.tensor([[1], [2]])).tolist() == [1.5]


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda rows: rows[::-1, ::-2],
        lambda rows: rows[::-2, 3:],
        lambda rows: rows[:, :1],
        lambda rows: rows.astype(">f4"),
        lambda rows: np.broadcast_to(rows[0], rows.shape),
        lambda rows: np.frombuffer(b"\0" + rows.tobytes(), np.float32, offset=1).reshape(7, 40),
        lambda rows: torch.from_numpy(rows).T,
        lambda rows: tuple(rows.T),
    ],
)
def test_any_memory_layout(view):
    rows = view(ROWS)
    assert_allclose(np.asarray(aggregate(rows)), np.median(np.asarray(rows), axis=0), atol=1e-6)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("n", [1, 7])
def test_the_input_is_neither_changed_nor_aliased(rule, n):
    rows = ROWS[:n].copy()
    result = aggregate(rows, rule, f=n // 5, strict=False)
    result += 1
    assert_array_equal(rows, ROWS[:n])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("n", "row"), [(1, 0), (7, 0), (7, 6)])
def test_every_rule_names_a_non_finite_row(rule, value, n, row):
    rows = ROWS[:n].copy()
    rows[row, 39] = value
    with pytest.raises(NonFiniteRow, match=f"row {row} "):
        aggregate(rows, rule, strict=False)


def test_a_row_of_weight_zero_is_checked_too():
    with pytest.raises(NonFiniteRow, match="row 1 "):
        aggregate([[1.0], [np.nan]], "fedavg", num_examples=[1, 0])


@pytest.mark.parametrize("rule", RULES)
def test_threads_do_not_change_the_result(rule):
    rows = np.random.default_rng(1).standard_normal((7, 150_001), np.float32)
    assert_array_equal(aggregate(rows, rule, threads=1), aggregate(rows, rule, threads=3))


def test_a_rule_of_ones_own_gets_f_and_its_parameters():
    assert_array_equal(aggregate(ROWS, OWN_RULE, offset=2), ROWS[7 // 5 + 2])


@pytest.mark.parametrize(
    ("updates", "message"),
    [
        ([], "no updates"),
        (np.zeros((0, 3)), "no updates"),
        (np.zeros((3, 0)), "no values"),
        (np.zeros(3), r"not shape \(3,\)"),
        (np.zeros((2, 2, 2)), r"not shape \(2, 2, 2\)"),
        ([1.0, 2.0], r"row 0 has shape \(\)"),
        ([[1, 2], [1]], "row 1 has 1 values but row 0 has 2"),
        ([[1, [2]]], "real numbers"),
        ([["1", "2"]], "real numbers"),
        ([{"weight": "text"}], "no floating-point values"),
        ([{"weight": np.array(["text"])}], "not numbers"),
        ([{"weight": np.ones(2)}, np.ones(2)], "not a ndarray"),
        (np.ones((2, 2), complex), "complex"),
        (torch.ones(2, 2, dtype=torch.complex64), "complex"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 4), "masked"),
        (None, "real numbers"),
        (np.array([[1, 2], [3, 1e300]]), "row 1 holds a value beyond float32"),
    ],
)
def test_bad_updates(updates, message):
    with pytest.raises(ConfigError, match=message):
        aggregate(updates)


@pytest.mark.parametrize(
    ("rule", "params", "message"),
    [
        ("Krumm", {}, "did you mean 'krum'.*valid choices"),
        (None, {}, "valid choices"),
        ("os:getcwd", {}, "subclass"),
        ("multi-krum", {"k": 2}, "parameter 'k'; valid choices: arc, bucketing, f, m, nnm"),
        ("krum", {"f": 3}, "at least 9 updates, but got 7"),
        ("multi-krum", {"f": 1, "m": 7}, "at least 8"),
        ("trimmed-mean", {"f": 4}, "at least 9"),
        ("bulyan", {"f": 2}, "at least 11"),
        ("median", {"f": 4, "nnm": True}, "at least 9"),
        ("median", {"f": 4, "arc": True}, "at least 9"),
        ("median", {"f": 2, "bucketing": 2}, "at least 9"),
        ("krum", {"f": 1, "bucketing": 2}, "at least 9"),
        ("median", {"bucketing": True}, "bucketing must be a whole number"),
        ("foolsgold", {"bucketing": 2, "nnm": True}, "a record of each client"),
        ("cge", {"f": 4}, "at least 9"),
        ("mean-around-median", {"f": 4}, "at least 9"),
        ("krum", {"f": -1}, "f must be a whole number"),
        ("krum", {"f": 0.2}, "f must be a whole number"),
        ("trimmed-mean", {"fraction": 0.5}, "below 0.5"),
        ("centered-clipping", {"tau": float("nan")}, "tau must be"),
        ("median", {"nnm": "no"}, "true or false"),
        ("median", {"threads": 0}, "threads must be"),
        ("fedavg", {"num_examples": [1, -1, 1, 1, 1, 1, 1]}, "none negative"),
        ("fedavg", {"num_examples": [1]}, "7 finite numbers"),
        ("fedavg", {"num_examples": [0] * 7}, "every client reported 0"),
        ("foolsgold", {"client_ids": "aabcdef"}, "7 different ids"),
        ("ensemble", {}, "needs validation data"),
        ("guard", {}, "its loss"),
        ("fltrust", {}, "recipe"),
    ],
)
def test_bad_arguments(rule, params, message):
    with pytest.raises(ConfigError, match=message):
        aggregate(ROWS, rule, **params)


def test_numpy_input_needs_only_numpy():
    script = (
        "import sys, fedserve; fedserve.aggregate([[1], [2], [3], [4], [5]], 'krum');"
        "print(*{'torch', 'pydantic', 'grpc', 'scipy', 'cupy', 'ml_dtypes'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_the_docstring_example():
    assert doctest.testmod(fedserve.rules.aggregate) == (0, 1)
