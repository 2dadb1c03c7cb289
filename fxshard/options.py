"""Options as people type them, checked and turned into a Request."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any

from fxshard import loading_options
from fxshard.core import choices
from fxshard.core.batch_rows import least_replica_batch
from fxshard.core.cluster import Cluster, Gpu, weakest
from fxshard.core.errors import FxshardError
from fxshard.core.gpu_counts import is_several
from fxshard.core.request import Loading, Pins, Request, Workload
from fxshard.core.units import format_bytes, parse_bytes
from fxshard.cost_model.hardware import gpu_list, profiles
from fxshard.cost_model.hardware.devices import CPU, Device, free_shares, least_host_bytes

Options = dict[str, Any]  # checked options, each of the type that its parser returns

_DEGREES = ("tp", "pp", "dp", "cp")
_ALIASES = {
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp64": "float64",
    "f64": "float64",
    "double": "float64",
    "inference": "infer",
    "training": "train",
    "generation": "generate",
    "adam": "adamw",  # the same state, and so the same budget
    "one_process": "one-process",
    "zero_bubble": "zero-bubble",
}
# What transformers and TRL call some options.
_NAMES_ELSEWHERE = {
    "load_in_4bit": 'quantize="nf4"',
    "load_in_8bit": 'quantize="int8"',
    "quantization_config": "quantize",
    "peft_config": "lora",
}
TURNED_OFF = {"autocast": None, "offload": "none", "quantize": None}  # what a request then has
_ASK_FOR_DEFAULT = {
    ("dtype", "auto"),
    *((name, word) for name in TURNED_OFF for word in ("none", "false")),
}


def parse_options(**options: object) -> Request:
    """Return the request that the options stand for. An option that is None counts as not given.

    This imports torch only to detect GPUs, when `gpu` or `gpus` is left open.
    """
    return request_for(check_options(**options), devices=None)


def request_for(given: Options, devices: Sequence[Device] | None) -> Request:
    """Return the request for checked options, on the ranks' devices or with None on the GPUs present."""
    loading_options.check_adapters(given)
    listed_gpus = len(given["gpu"]) if _has_gpu_list(given) else None
    gpus = given.get("gpus") or len(devices or ()) or listed_gpus or _world_size()
    if devices is None:
        devices = () if gpus and "gpu" in given else profiles.detect_devices()
    gpus = gpus or len(devices) or _implied_gpus(given)
    _check_degrees(given, gpus)
    devices = devices[:gpus]
    assumed = [name for name in ("gpu", "batch", "seq", "dtype", "task") if name not in given]
    if "gpu" in assumed and devices and all(map(profiles.has_profile, devices)):
        assumed.remove("gpu")
    settings: Options = {"headroom": choices.DEFAULT_HEADROOM, **_fields_of(Request, given)}
    return Request(
        cluster=replace(_cluster(given, gpus, devices), host_memory_bytes=_host_limit(given, devices)),
        workload=Workload(**_fields_of(Workload, given)),
        pins=_pins(given),
        loading=Loading(**_fields_of(Loading, given)),
        assumed=tuple(assumed),
        **settings,
    )


def check_options(**options: object) -> Options:
    """Return the options that were given, in canonical spelling. This never imports torch."""
    for name in options:
        if name not in _PARSERS:
            close = difflib.get_close_matches(name, _PARSERS, n=1)
            meant = _NAMES_ELSEWHERE.get(name, close[0] if close else None)
            hint = f"Did you mean {meant}? " if meant else ""
            raise FxshardError(f"There is no option {name!r}. {hint}The options are {', '.join(_PARSERS)}.")
    parsed = {name: _PARSERS[name](name, value) for name, value in options.items() if value is not None}
    given = _with_widths({name: value for name, value in parsed.items() if value is not None})
    if "gpus" in given:
        _check_degrees(given, given["gpus"])
    return given


def _fields_of(cls: type, given: Options) -> Options:
    """Return the options that are fields of a dataclass."""
    return {field.name: given[field.name] for field in fields(cls) if field.name in given}


def _pins(given: Options) -> Pins:
    pins = _fields_of(Pins, given)
    if _has_widths(given):
        pins["widths"] = pins.pop("tp")
    return Pins(**pins)


def _has_widths(given: Options) -> bool:
    return isinstance(given.get("tp"), tuple)


def _has_gpu_list(given: Options) -> bool:
    return isinstance(given.get("gpu"), tuple)


def _cluster(given: Options, gpus: int, devices: Sequence[Device]) -> Cluster:
    if "gpu" in given:
        by_rank = gpu_list.profiles_of(given["gpu"], gpus)
        per_node = choices.DEFAULT_GPUS_PER_NODE
        # A profile replaces the devices' figures, but ranks on one GPU still share it. A CPU only stands in.
        devices = [
            Device(device.name, 0, identity=device.identity) for device in devices if device.name != CPU
        ]
    else:
        by_rank = profiles.profiles_for_devices(devices) or gpu_list.profiles_of(profiles.DEFAULT_GPU, gpus)
        if len(by_rank) != gpus:  # this machine's GPUs stand for others that it can't see
            by_rank = (weakest(by_rank),) * gpus
        # The devices share a machine, unless torchrun has given the size of its nodes.
        per_node = max(choices.DEFAULT_GPUS_PER_NODE, len(devices))
    limits, whole = _limits(given, by_rank, devices)
    return Cluster(by_rank[0], limits, given.get("gpus_per_node", per_node), whole).with_profiles(by_rank)


def _limits(
    given: Options, by_rank: Sequence[Gpu], devices: Sequence[Device]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return each rank's memory limit, and the whole memory of its device if any limit is less than that."""
    gpus = len(by_rank)
    if "memory" in given or not devices or (_has_gpu_list(given) and len(devices) != gpus):
        return _for_each_rank(given.get("memory", [gpu.memory_bytes for gpu in by_rank]), gpus), ()
    devices = [
        replace(device, memory_bytes=device.memory_bytes or gpu.memory_bytes)
        for device, gpu in zip(devices, by_rank)
    ]
    limits = _for_each_rank(free_shares(devices), gpus)
    whole = _for_each_rank([_whole_bytes(device) for device in devices], gpus)
    return limits, whole if whole != limits else ()


def _host_limit(given: Options, devices: Sequence[Device]) -> int | None:
    """Return the host memory of a node. Unless given, it is known only if the GPUs are present.

    Under torchrun `devices` are those of all ranks, so every rank comes to the same limit.
    """
    if "host_memory" in given or given.get("offload", "none") == "none":
        return given.get("host_memory")
    return least_host_bytes(devices)


def _for_each_rank(limits: Sequence[int], gpus: int) -> tuple[int, ...]:
    """Return a limit for each rank. One may stand for all, or this machine's for others that it can't see."""
    return tuple(limits) if len(limits) == gpus else (min(limits),) * gpus


def _whole_bytes(device: Device) -> int:
    """Return the most that a rank may count on. A host can swap, so it holds what the default GPU does."""
    if device.name == CPU:
        return max(device.memory_bytes, profiles.find_gpu(profiles.DEFAULT_GPU).memory_bytes)
    return device.memory_bytes


def _world_size() -> int | None:
    text = os.environ.get("WORLD_SIZE")
    return _parse_count("WORLD_SIZE", text, most=choices.MAX_GPUS) if text else None


def _implied_gpus(given: Options) -> int:
    """Return the number of GPUs that the memory limits or the pinned degrees imply."""
    if len(given.get("memory", ())) > 1:
        return _parse_count("gpus", len(given["memory"]), most=choices.MAX_GPUS)
    if pinned := _pinned_factors(given):
        gpus = math.prod(pinned.values()) + given.get("idle", 0)
        return _parse_count("gpus (tp * pp * dp)", gpus, most=choices.MAX_GPUS)
    raise FxshardError("This machine has no GPUs to count. Say how many to plan for: --gpus 8, or gpus=8.")


def _pinned_factors(given: Options) -> dict[str, int]:
    """Return the pinned factors of the number of GPUs that work, by their spelling in a message."""
    if not _has_widths(given):
        return {f"{name}={given[name]}": given[name] for name in _DEGREES if name in given}
    replica = {f"tp={'+'.join(map(str, given['tp']))}": sum(given["tp"])}
    return replica | {f"{name}={given[name]}": given[name] for name in ("dp", "cp") if name in given}


def _with_widths(given: Options) -> Options:
    """Return the options with the `pp` that a `tp` for each stage implies. Equal widths become one `tp`."""
    if not _has_widths(given):
        return given
    widths = given["tp"]
    if given.get("pp", len(widths)) != len(widths):
        raise FxshardError(f"tp has widths for {len(widths)} stages, but pp is {given['pp']}. Leave pp out.")
    return given | {"tp": widths if len(set(widths)) > 1 else widths[0], "pp": len(widths)}


def _check_degrees(given: Options, gpus: int) -> None:
    """Refuse options that contradict the number of GPUs, the mode or the batch."""
    _check_lists_by_gpu(given, gpus)
    _check_product_of_degrees(given, gpus)
    if given.get("cp", 1) > 1 and given.get("mode") == "generate":
        raise FxshardError(
            f"cp={given['cp']} divides no call that keeps a cache, so it can't go with mode=generate. "
            "Use tp, which divides the cache by its heads."
        )
    _check_least_batch(given, gpus)


def _check_lists_by_gpu(given: Options, gpus: int) -> None:
    if _has_gpu_list(given) and len(given["gpu"]) != gpus:
        raise FxshardError(
            f"gpu lists {len(given['gpu'])} for {gpus} gpus. Name one profile for all, or one for each."
        )
    if (limits := len(given.get("memory", ()))) not in (0, 1, gpus):
        raise FxshardError(f"memory has {limits} limits for {gpus} gpus. Give one for all, or one for each.")


def _check_product_of_degrees(given: Options, gpus: int) -> None:
    """The pinned degrees must divide the GPUs that work, and use them all if none is left open."""
    if (idle := given.get("idle", 0)) >= gpus:
        raise FxshardError(f"idle={idle} leaves none of gpus={gpus} to work. Lower idle.")
    pinned, working = _pinned_factors(given), gpus - idle
    product, spelled = math.prod(pinned.values()), " * ".join(pinned)
    available = f"gpus={gpus} less idle={idle}" if idle else f"gpus={gpus}"
    working_name = "gpus less idle" if idle else "gpus"
    are_all_pinned = all(name in given for name in ("tp", "pp", "dp"))
    spare = gpus - product if are_all_pinned else gpus % product
    leave_idle = f" Or leave {spare} unused, with idle={spare}." if 0 < spare < gpus else ""
    if are_all_pinned and product != working:
        raise FxshardError(
            f"{spelled} is {product}, but {working_name} is {working}. "
            f"Set gpus to {product + idle}, or leave a degree open.{leave_idle}"
        )
    if working % product and _has_widths(given):
        raise FxshardError(
            f"{spelled} takes {product} GPUs, which does not divide {available}. "
            f"Change the widths.{leave_idle}"
        )
    if working % product:
        divisors = ", ".join(str(n) for n in range(1, working + 1) if working % n == 0)
        names = " * ".join(name for name in _DEGREES if name in given)
        raise FxshardError(
            f"{spelled} does not divide {available}. Make {names} one of {divisors}, "
            f"or {working_name} a multiple of {product}.{leave_idle}"
        )


def _check_least_batch(given: Options, gpus: int) -> None:
    """Each microbatch of each replica needs a row."""
    dp, spelled = _pins(given).replicas(gpus) or 1, " * ".join(_pinned_factors(given))
    microbatches = least_replica_batch(given.get("mode", "infer"), given.get("microbatches"))
    least_batch = dp * microbatches
    if "batch" in given and given["batch"] < least_batch:
        causes = []
        if dp > 1:
            causes.append(f"dp={dp}" if "dp" in given else f"dp={dp} (left by {spelled})")
        if microbatches > 1:
            causes.append(f"microbatches={microbatches}")
        raise FxshardError(
            f"{' * '.join(causes)} needs a batch of at least {least_batch}, but batch is {given['batch']}. "
            "Raise batch, or divide it less."
        )


def _as_number(value: object) -> float:
    """Return a value as a float. Anything that is no number gives NaN, which passes no range check."""
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    return math.nan


def _parse_count(name: str, value: object, most: int, least: int = 1) -> int:
    number = _as_number(value)
    if not (least <= number <= most and number.is_integer()):
        raise FxshardError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(number)


def _parse_gpus(name: str, value: object) -> int:
    if is_several(value):
        raise FxshardError(
            f"{name} must be one count here, not {value!r}. "
            "`fxshard plan` and fxshard.sweep() compare several."
        )
    return _parse_count(name, value, choices.MAX_GPUS)


def _parse_tp(name: str, value: object) -> int | tuple[int, ...]:
    """Return one width for all stages, or one for each, which may be typed as `4,4,2`, `4+4+2` or `4 4 2`."""
    if isinstance(value, str) and re.search(r"\d\s*[,+]|\d\s+\d", value):
        value = re.split(r"\s*[,+]\s*|\s+", value.strip().strip("()[] ").rstrip(", "))
    if not isinstance(value, list | tuple) or not value:
        return _parse_count(name, value, choices.MAX_GPUS)
    widths = tuple(_parse_count(f"Each width in {name}", width, choices.MAX_GPUS) for width in value)
    _parse_count(f"The sum of the widths in {name}", sum(widths), choices.MAX_GPUS)
    return widths


def _parse_word(name: str, value: object) -> str | None:
    """Return the canonical spelling of a word, or None where it asks for the default."""
    word = str(value).strip().lower().removeprefix("torch.").replace("-", "_")
    if (name, word) in _ASK_FOR_DEFAULT:
        return None
    word = _ALIASES.get(word, word)
    if word not in choices.WORDS[name]:
        raise FxshardError(f"{name} must be one of {', '.join(choices.WORDS[name])}, not {value!r}.")
    return word


def _parse_memory(name: str, value: object) -> tuple[int, ...]:
    """Return the limits in bytes: one for all GPUs, or one for each."""
    parts = value.split(",") if isinstance(value, str) else value
    texts = [str(part).strip() for part in (parts if isinstance(parts, list | tuple) else [parts])]
    runs = [_run_of_sizes(text) for text in texts]
    if not runs or not all(count and 1 <= limit <= choices.MAX_MEMORY_BYTES for count, limit in runs):
        raise FxshardError(
            f"{name} must be a size such as 16GiB, at most {format_bytes(choices.MAX_MEMORY_BYTES)}, "
            f"or one for each GPU such as 24GiB,3x8GiB; not {value!r}."
        )
    # "16,160MiB" and "24,8,8GiB" would otherwise give some GPU a few bytes.
    if isinstance(value, str) and len({text[-1].isalpha() for text in texts}) > 1:
        raise FxshardError(f"In {name} {value!r} a comma separates GPUs. Give each size its unit.")
    _parse_count(f"The number of GPUs in {name}", sum(count for count, _ in runs), most=choices.MAX_GPUS)
    return tuple(limit for count, limit in runs for _ in range(count))


def _run_of_sizes(text: str) -> tuple[int, int]:
    """Return the count and the bytes of a text such as `3x8GiB`. The bytes are 0 if it has no size."""
    run = re.fullmatch(r"(\d{1,12})\s*[xX]\s*(.+)", text)
    count, size = run.groups() if run else ("1", text)
    return int(count), parse_bytes(size) or 0


def _parse_task(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise FxshardError(f"{name} must be a name such as causal-lm, not {value!r}.")
    return value.strip().lower().replace("_", "-")


def _parse_lora(name: str, value: object) -> int | dict[str, object]:
    settings = loading_options.peft_settings(name, value)
    return settings or _parse_count(f"{name}, unless it is a PEFT config,", value, choices.MAX_LORA_RANK)


def _parse_zero(name: str, value: object) -> int:
    if (level := _as_number(value)) not in choices.ZERO_LEVELS:
        raise FxshardError(
            f"{name} must be 0, or have the replicas divide the optimizer's state (1), the gradients too "
            f"(2), or the weights as well (3); not {value!r}."
        )
    return int(level)


def _parse_host_memory(name: str, value: object) -> int:
    if not 1 <= (limit := parse_bytes(str(value).strip()) or 0) <= choices.MAX_MEMORY_BYTES:
        raise FxshardError(
            f"{name} must be one size for a node, such as 512GiB, at most "
            f"{format_bytes(choices.MAX_MEMORY_BYTES)}; not {value!r}."
        )
    return limit


def _parse_slack(name: str, value: object) -> float:
    if not 0 <= (slack := _as_number(value)) <= choices.MAX_SLACK:
        raise FxshardError(
            f"{name} must be from 0 to {choices.MAX_SLACK:g}, where 0.1 is 10%; not {value!r}."
        )
    return slack


def _parse_headroom(name: str, value: object) -> float:
    if not 0 <= (share := _as_number(value)) < 1:
        raise FxshardError(f"{name} must be at least 0 and below 1, where 0.05 is 5%; not {value!r}.")
    return share


def _parse_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):  # the string "false" must not switch it on
        raise FxshardError(f"{name} must be True or False, not {value!r}.")
    return value


_PARSERS: dict[str, Callable[[str, object], object]] = {
    **{name: partial(_parse_count, most=most) for name, most in choices.COUNTS.items()},
    **dict.fromkeys(choices.WORDS, _parse_word),
    "gpus": _parse_gpus,
    "tp": _parse_tp,
    "idle": partial(_parse_count, most=choices.MAX_GPUS, least=0),
    "images": partial(_parse_count, most=choices.MAX_IMAGES, least=0),
    "gpu": gpu_list.parse_gpu,
    "memory": _parse_memory,
    "host_memory": _parse_host_memory,
    "task": _parse_task,
    "zero": _parse_zero,
    "slack": _parse_slack,
    "headroom": _parse_headroom,
    "expert_parallel": _parse_switch,
    "sequence_parallel": _parse_switch,
    "master_weights": _parse_switch,
    "padded": _parse_switch,
    "torch_compile": _parse_switch,
    "trust_remote_code": _parse_switch,
    "lora": _parse_lora,
    **loading_options.PARSERS,
}
