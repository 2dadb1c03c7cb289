"""Measure this machine and write it down as a hardware profile."""

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fxshard.core.cluster import MATMUL_EFFICIENCY, Gpu
from fxshard.core.errors import FxshardError
from fxshard.core.textfile import as_path, write_text
from fxshard.core.units import spell_bytes
from fxshard.cost_model.hardware import profiles

MAX_SECONDS = 60.0
_START_S = 120.0  # allowed for importing torch and meeting the other rank
_RUN_BUDGETS = 20  # allowed for all measurements together, in multiples of the time for one
_POLL_S = 0.05
_FALLBACK_GPU = "l4"  # a PCIe card on a modest network: the safer guess for an unknown one

log = logging.getLogger("fxshard")


def calibrate(path: str | os.PathLike[str], seconds: float = 1.0) -> Gpu:
    """Time each figure for about `seconds`, on the first two GPUs or else two CPU processes."""
    if not 0 < seconds <= MAX_SECONDS:
        raise FxshardError(f"seconds must be above 0 and at most {MAX_SECONDS:g}, not {seconds}.")
    as_path(path, "gpu profile")  # before the measurements, and not after them
    log.info("Looking for GPUs")
    devices = profiles.detect_devices()[:2]
    log.info("Timing matmuls, memory, launches and links on %s", devices[0].name if devices else "the CPU")
    figures = _run_probes("cuda" if devices else "cpu", len(devices) or 2, seconds)
    write_text(path, profile_text(devices, figures), "gpu profile")
    return profiles.find_gpu(Path(path))


def profile_text(devices: tuple[profiles.Device, ...], figures: dict[str, float]) -> str:
    """Return a profile as TOML. What was not measured comes from the nearest built-in profile."""
    if not devices:
        base = "cpu"
    elif profiles.has_profile(devices[0]):
        base = profiles.find_gpu(devices[0].name).name
    else:
        base = _FALLBACK_GPU
    where = devices[0].name if devices else "the CPU"
    lines = [f"format = {profiles.FORMAT}", f'extends = "{base}"']
    if devices:
        lines.append(f'memory = "{spell_bytes(min(device.memory_bytes for device in devices))}"')
        # A GPU's profile holds peak rates, and these were achieved.
        figures = {
            key: value / MATMUL_EFFICIENCY if "tflops" in key else value for key, value in figures.items()
        }
    lines += [f"{key} = {value:.4g}" for key, value in figures.items()]
    source = f"measured by fxshard calibrate on {where}: {', '.join(figures)}"
    lines.append(f"sources = [{json.dumps(source, ensure_ascii=False)}]")
    return "\n".join(lines) + "\n"


def _run_probes(kind: str, ranks: int, seconds: float) -> dict[str, float]:
    """Start a process for each rank, and return the figures that the first one measured."""
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), None)
    env = {"OMP_NUM_THREADS": "1", **os.environ}  # torchrun's default
    if loopback:
        env |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"rank-{rank}.log") for rank in range(ranks)]
        processes = []
        try:
            for rank, path in enumerate(logs):
                arguments = map(str, (kind, rank, ranks, seconds, folder))
                command = [sys.executable, "-m", "fxshard.cost_model.hardware.probe", *arguments]
                with path.open("wb") as output:
                    processes.append(
                        subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)
                    )
            _wait(processes, logs, time.monotonic() + _START_S + _RUN_BUDGETS * seconds)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return json.loads(Path(folder, "figures.json").read_text())


def _wait(processes: list[subprocess.Popen[bytes]], logs: list[Path], deadline: float) -> None:
    """Watch all ranks at once: one that waits for a dead peer would never end."""
    while (codes := [process.poll() for process in processes]) != [0] * len(processes):
        for rank, code in enumerate(codes):
            if code:
                last = logs[rank].read_text(errors="replace").strip().rpartition("\n")[2]
                raise FxshardError(f"Calibration failed on rank {rank} with status {code}: {last}")
        if time.monotonic() > deadline:
            raise FxshardError("Calibration did not finish in time. Run it on an idle machine.")
        time.sleep(_POLL_S)
