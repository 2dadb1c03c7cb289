"""The hardware profile that the checks hold a machine to."""

from collections.abc import Sequence

import torch

from fxshard.core.cluster import Gpu, weakest
from fxshard.cost_model.hardware import gpu_list, profiles


def profile_of(devices: Sequence[torch.device], named: str | None) -> Gpu:
    """Return the weakest of the profiles that the user named, or else of those that plans use here."""
    if named or devices[0].type != "cuda":
        return weakest(gpu_list.profiles_of(gpu_list.parse_gpu("gpu", named or "cpu"), len(devices)))
    present = profiles.detect_devices()
    return weakest(profiles.profiles_for_devices([present[device.index] for device in devices]))
