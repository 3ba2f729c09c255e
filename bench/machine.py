"""The hardware and library versions behind a figure, and this process's memory."""

import platform
from collections.abc import Callable, Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from fedserve.kernels.base import Backend


def proc_field(file: str, key: str) -> str | None:
    path = Path("/proc") / file
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), None)


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def describe_machine(backend: Backend, packages: Iterable[str]) -> dict[str, str]:
    versions = {name: installed_version(name) for name in ("fedserve", "numpy", *packages)}
    return {
        "processor": proc_field("cpuinfo", "model name") or platform.machine(),
        "back end": backend.describe(),
        "system": platform.system(),
        "python": platform.python_version(),
        **{name: found for name, found in versions.items() if found},
    }


def _peak_resident_bytes() -> int:
    return 1024 * int((proc_field("self/status", "VmHWM") or "0").split()[0])


def with_peak_memory(run: Callable[[], Any]) -> tuple[Any, int | None]:
    """The result, and how far resident memory rose meanwhile (None where Linux cannot say)."""
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
    except OSError:
        return run(), None
    before = _peak_resident_bytes()
    result = run()
    return result, _peak_resident_bytes() - before
