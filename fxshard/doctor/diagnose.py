"""The doctor's jobs, in order. They take turns, so that none slows or fills another's devices."""

import tempfile
from dataclasses import replace
from pathlib import Path

from fxshard.core.errors import FxshardError
from fxshard.cost_model.hardware.gpu_list import parse_gpu
from fxshard.doctor.installation import check_versions
from fxshard.doctor.results import MACHINE, MOST_RANKS, ONE_PROCESS, TORCHRUN, Result, Settings
from fxshard.doctor.supervisor import Supervisor

_LONGEST_TIMEOUT_S = 86400


def diagnose(settings: Settings, executor: str | None = None) -> list[Result]:
    """Check the machine, and then one executor or both."""
    settings = _with_listed_gpus(settings)
    _check_settings(settings)
    results = [Result(MACHINE, "versions", check_versions())]
    with tempfile.TemporaryDirectory(prefix="fxshard-doctor-") as scratch:
        machine = Supervisor(MACHINE, settings, Path(scratch))
        results += machine.run()
        if results[-1].name == "start":  # torch itself does not work
            return results
        settings = replace(settings, devices=machine.devices)
        executor_results = []
        for group in [executor] if executor else [ONE_PROCESS, TORCHRUN]:
            executor_results += Supervisor(group, settings, Path(scratch)).run()
    if not executor_results:
        raise FxshardError(f"No check has {settings.only!r} in its name. Try training, memory or time.")
    return results + executor_results


def _with_listed_gpus(settings: Settings) -> Settings:
    """Return the settings with the number of GPUs that a profile for each of them implies."""
    names = settings.gpu and parse_gpu("gpu", settings.gpu)
    return replace(settings, gpus=settings.gpus or len(names)) if isinstance(names, tuple) else settings


def _check_settings(settings: Settings) -> None:
    named = len(settings.devices)
    if settings.gpus and named and settings.gpus != named:
        raise FxshardError(f"gpus is {settings.gpus}, but devices names {named}. Give one of the two.")
    if (settings.gpus or named) > MOST_RANKS:
        raise FxshardError(
            f"The doctor checks at most {MOST_RANKS} GPUs at a time. Choose them with --devices."
        )
    if not 0 < settings.timeout_s <= _LONGEST_TIMEOUT_S:
        raise FxshardError(f"timeout must be above 0 and at most {_LONGEST_TIMEOUT_S} seconds.")
