"""`fedserve doctor`: what this installation can compute on."""

import json
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Any

import typer

from fedserve.errors import DeviceError

_PACKAGES = ("fedserve", "numpy", "torch", "grpcio", "protobuf", "safetensors")


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show the back ends, the SIMD target and library versions, and self-check each GPU.

    Example: fedserve doctor --json
    """
    cpu, cuda = _cpu(), _cuda()
    usable = [each["name"] for each in (*cuda["cards"], cpu) if each["problem"] is None]
    report = {
        "version": 1,
        "auto": usable[0] if usable else None,
        "cpu": cpu,
        "cuda": cuda,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {
            "python": platform.python_version(),
            **{name: _installed(name) for name in _PACKAGES},
            **cuda.pop("versions"),
        },
    }
    typer.echo(json.dumps(report, indent=2) if as_json else _as_text(report))


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _cpu() -> dict[str, Any]:
    try:
        from fedserve.kernels.cpu import CpuBackend, available_targets

        backend = CpuBackend()
    except DeviceError as error:
        return {"name": "cpu", "problem": str(error)}
    return {
        "name": "cpu",
        "problem": None,
        "description": backend.describe(),
        "target": backend.target,
        "targets": list(available_targets()),
        "threads": backend.threads,
    }


def _cuda() -> dict[str, Any]:
    from fedserve.kernels.cuda import card_count, load_cupy

    found: dict[str, Any] = {"problem": None, "cards": [], "versions": {}}
    try:
        cupy = load_cupy()
        found["versions"]["cupy"] = cupy.__version__
        found["cards"] = [_card(index) for index in range(card_count())]
        major, minor = divmod(cupy.cuda.runtime.driverGetVersion(), 1000)
        found["versions"]["CUDA driver"] = f"{major}.{minor // 10}"
    except DeviceError as error:
        found["problem"] = str(error)
    return found


def _card(index: int) -> dict[str, Any]:
    from fedserve.kernels.cuda import first_working_backend

    try:
        description = first_working_backend(index).describe()
    except DeviceError as error:
        return {"name": f"cuda:{index}", "problem": str(error)}
    return {"name": f"cuda:{index}", "problem": None, "description": description}


def _as_text(report: dict[str, Any]) -> str:
    cpu, cuda = report["cpu"], report["cuda"]
    lines = ["Back ends"]
    for each in (cpu, *(cuda["cards"] or [{"name": "cuda", **cuda}])):
        if each["problem"]:
            lines.append(f"  {each['name']}: not usable: {each['problem']}")
        elif each is cpu:
            lines.append(f"  {each['description']} (SIMD targets: {', '.join(each['targets'])})")
        else:
            lines.append(f"  {each['description']}, passed its self-check")
    lines += [f'  device = "auto" uses {report["auto"] or "nothing: only clients can run"}', ""]
    lines.append(f"Versions ({report['system']})")
    lines += [f"  {name}: {found or 'not installed'}" for name, found in report["versions"].items()]
    return "\n".join(lines)
