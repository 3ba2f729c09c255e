#!/usr/bin/env python3
"""Proves the CUDA path on a machine with a GPU, offline and within ten minutes.

Builds this checkout into a temporary folder, runs the tests that need a card, compute-sanitizer
and the benchmarks, and writes one JSON file. Exits with 0 only if every step passed. Missed speed
targets, which are stated for an H100, do not fail it.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 560
PYTHON = sys.executable
PIP = (PYTHON, "-m", "pip", "install", "--no-index", "--no-deps", "--quiet")
SUITES = {
    "conformance": "test_device.py",
    "server": "test_device_server.py",
    "engine": "test_device_engine.py",
    "tiles": "test_device_tiles.py",
    "shards": "test_device_shards.py",
}
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")

FIND_GPU = """
import sys
try:
    import cupy, torch
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    torch.zeros(1, device="cuda")
except Exception as error:
    sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")
print(f"{name}, CuPy {cupy.__version__}, PyTorch {torch.__version__}")
"""


class Check:
    """Runs steps in `folder`, which holds the built package, and keeps what each one showed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.started = time.monotonic()
        self.steps: dict[str, dict] = {}

    def run(self, name: str, limit: float, *command: object) -> bool:
        started = time.monotonic()
        limit = max(min(limit, self.started + TOTAL_SECONDS - started), 0)
        path = os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))
        process = subprocess.Popen(
            [str(part) for part in command],
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # so that a compiler or sanitizer goes down with its children
        )
        try:
            output = process.communicate(timeout=limit)[0]
            status = "passed" if process.returncode == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                output = process.communicate()[0]
        return self.record(name, status, output, time.monotonic() - started)

    def record(self, name: str, status: str, output: str, seconds: float = 0.0) -> bool:
        output = output.strip()
        self.steps[name] = {
            "status": status,
            "seconds": round(seconds, 1),
            "output": output[-8000:],
        }
        last_line = output.rpartition("\n")[2]
        print(f"{name}: {status} ({seconds:.0f} s) {last_line}", flush=True)
        return status == "passed"

    def build(self, wheels: Path | None) -> bool:
        target = ("--target", self.folder)
        if wheels and not self.run("wheels", 60, *PIP, *target, *wheels.resolve().glob("*.whl")):
            return False
        for part in ("tests", "bench"):
            shutil.copytree(ROOT / part, self.folder / part, dirs_exist_ok=True)
        shutil.copy(ROOT / "pyproject.toml", self.folder)
        build_dir = f"--config-settings=build-dir={self.folder / 'build'}"
        return self.run("build", 240, *PIP, *target, "--no-build-isolation", build_dir, ROOT)

    def pytest(self, name: str, limit: float, module: str) -> None:
        results = self.folder / f"{name}.xml"
        # The root conftest.py is left out, because it needs more than pytest.
        options = ("-q", "--tb=short", "--confcutdir=tests/cuda", f"--junitxml={results}")
        self.run(name, limit, PYTHON, "-m", "pytest", *options, f"tests/cuda/{module}")
        if results.exists():
            suite = ElementTree.parse(results).getroot()[0]
            counts = ("tests", "failures", "errors", "skipped")
            self.steps[name].update({count: int(suite.attrib[count]) for count in counts})

    def sanitize(self, tool: str, limit: float) -> None:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        program = shutil.which("compute-sanitizer") or shutil.which(
            "compute-sanitizer", path=toolkit
        )
        if program is None:
            self.record(tool, "not run", "compute-sanitizer is not on PATH or in CUDA_HOME")
            return
        options = ("--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no")
        self.run(tool, limit, program, *options, PYTHON, "-m", "tests.cuda.every_kernel")

    def test(self) -> None:
        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
            steps = [pool.submit(self.pytest, name, 240, module) for name, module in SUITES.items()]
            steps += [pool.submit(self.sanitize, tool, 180) for tool in SANITIZER_TOOLS]
        for step in steps:
            step.result()
        self.pytest("faults", 90, "test_device_faults.py")  # alone, as it fills the card

    def benchmark(self, name: str, limit: float, module: str, *options: object) -> dict | None:
        """What it has saved, even if it did not end."""
        results = self.folder / f"{name}.json"
        if self.run(name, limit, PYTHON, "-m", module, results, *options):
            print(self.steps[name]["output"])
        return json.loads(results.read_bytes()) if results.exists() else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check.json"))
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that this machine lacks")
    parser.add_argument("--gigabytes", type=float, default=2.0, help="the benchmark's matrix")
    given = parser.parse_args()
    given.out.parent.mkdir(parents=True, exist_ok=True)

    benchmark = rounds = tiles = None
    with TemporaryDirectory(prefix="fedserve-gpu-") as folder:
        check = Check(Path(folder))
        if not check.run("gpu", 60, PYTHON, "-c", FIND_GPU):
            print("This needs an NVIDIA GPU, CuPy and a CUDA build of PyTorch.")
            print("Without one, `pytest -k cuda` compiles and emulates the kernels.")
        elif check.build(given.wheels):
            check.test()
            benchmark = check.benchmark(
                "benchmark", 120, "bench.gpu", "--gigabytes", given.gigabytes
            )
            rounds = check.benchmark("rounds", 90, "bench.gpu_rounds")
            tiles = check.benchmark("tiles-benchmark", 60, "bench.gpu_tiles")

    passed = all(step["status"] == "passed" for step in check.steps.values())
    seconds = round(time.monotonic() - check.started, 1)
    report = {"version": 1, "passed": passed, "seconds": seconds, "steps": check.steps}
    text = json.dumps(
        {**report, "benchmark": benchmark, "rounds": rounds, "tiles": tiles}, indent=1
    )
    given.out.write_text(text + "\n", encoding="utf-8")
    print(f"{'Passed' if passed else 'Failed'}; wrote {given.out}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
