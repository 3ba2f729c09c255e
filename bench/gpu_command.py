"""The command line of the GPU benchmarks, without typer, which a card's machine may lack."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.results import Measurement, Report
from fedserve.errors import FedserveError


def parser_of(module: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="cuda")
    return parser


def with_matrix_size(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--gigabytes", type=float, default=2.0, help="size of the update matrix")
    given = parser.parse_args()
    if not given.device.startswith("cuda") or not given.gigabytes > 0:
        parser.error("--device must be cuda or cuda:N, and --gigabytes above zero")
    return given


def saving(measurements: Iterable[Measurement], report: Report, out: Path) -> Iterator[Measurement]:
    """After each one, so that a run that is cut short keeps what it has."""
    for each in measurements:
        report.measurements.append(each)
        report.save(out)
        yield each


@contextmanager
def errors_on_one_line() -> Iterator[None]:
    try:
        yield
    except (FedserveError, OSError) as error:
        sys.exit(f"error: {error}")
