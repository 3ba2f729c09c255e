import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

_NO_SAMPLES = "real data samples are absent; set FEDSERVE_SAMPLES to their folder"
_NO_GPU = "no CUDA device"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a skipped test fails")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # Data samples and a GPU are the two things that `make test-all` cannot install.
    excused = any(reason in str(report.longrepr) for reason in (_NO_SAMPLES, _NO_GPU))
    if report.skipped and item.config.getoption("--no-skips") and not excused:
        report.outcome = "failed"
        report.longrepr = f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def samples():
    """The folder of real data samples, which may not be redistributed with the project."""
    folder = Path(os.environ.get("FEDSERVE_SAMPLES", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip(_NO_SAMPLES)
    return folder
