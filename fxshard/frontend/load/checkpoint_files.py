"""Open a checkpoint's files, without reading their data."""

import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open

from fxshard.core.errors import FxshardError, FxshardWarning, first_line
from fxshard.core.textfile import read_json
from fxshard.frontend.load.hub import Location, fetch, local_file
from fxshard.frontend.load.lazy_tensor import LazyTensor, deferred, from_tensor
from fxshard.frontend.load.quantised.formats import float_tensors
from fxshard.frontend.load.quantised.settings import quantised_error

_SAFETENSORS = "model.safetensors"
_SAFETENSORS_INDEX = "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"
# The files that hold the weights or list those that do, in the order that from_pretrained prefers them.
_ENTRY_FILES = (_SAFETENSORS, _SAFETENSORS_INDEX, _PICKLE, "pytorch_model.bin.index.json")
_PARALLEL_REQUESTS = 8
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Checkpoint:
    """The tensors in a model's files."""

    tensors: dict[str, LazyTensor]  # under the checkpoint's own keys
    pickled: bool  # .bin files, which list a tied weight under each of its names

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the first float tensor that is neither codes nor scales."""
        dtypes = (tensor.dtype for tensor in float_tensors(self.tensors).values())
        return next((dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1), None)

    @property
    def has_data(self) -> bool:
        """Whether the files are at hand, and not only their headers."""
        return all(tensor.blocks for tensor in self.tensors.values())


def open_checkpoint(location: Location, variant: str | None) -> Checkpoint:
    """Open the weights, and download them if need be."""
    entry = next(filter(None, (fetch(location, _of_variant(name, variant)) for name in _ENTRY_FILES)), None)
    if entry is None:
        fix = "Check the connection to the hub" if location.commit else "Put them beside config.json"
        raise FxshardError(
            f"Found no weights for {location.name} ({_of_variant(_SAFETENSORS, variant)} or "
            f"{_of_variant(_PICKLE, variant)}). "
            f"{fix}; a config alone can only be planned."
        )
    paths = []
    for name in _weight_files(entry):
        path = fetch(location, name)
        if path is None:
            raise FxshardError(f"The checkpoint of {location.name} lacks {name}. Download or copy it again.")
        paths.append(path)
    return _open(paths)


def peek_checkpoint(location: Location, variant: str | None) -> Checkpoint | None:
    """Return the checkpoint if all of it is on this machine, and opens without reading its data."""
    entry = next(
        filter(None, (local_file(location, _of_variant(name, variant)) for name in _ENTRY_FILES)), None
    )
    paths = [local_file(location, name) for name in _weight_files(entry)] if entry else []
    if not paths or not all(path and _can_be_mapped(path) for path in paths):
        return None
    return _open(list(filter(None, paths)))


def hub_headers(location: Location, variant: str | None) -> Checkpoint | None:
    """Return keys, shapes and dtypes from the first bytes of the hub's safetensors files."""
    header = partial(
        huggingface_hub.parse_safetensors_file_metadata,
        location.name,
        revision=location.commit,
        token=location.access.token,
    )
    index = fetch(location, _of_variant(_SAFETENSORS_INDEX, variant))
    try:
        names = _weight_files(index) if index else [_of_variant(_SAFETENSORS, variant)]
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            headers = list(pool.map(header, map(location.on_hub, names)))
    except Exception as error:  # the hub client lets its HTTP library's errors through
        if getattr(getattr(error, "response", None), "status_code", None) != 404:
            cause = location.access.without_token(first_line(error))
            warnings.warn(
                f"Can't read the checkpoint headers of {location.name}: {cause} "
                "Its dtype and ties are taken from the config alone.",
                FxshardWarning,
                stacklevel=2,
            )
        return None
    tensors = {
        key: LazyTensor(tuple(info.shape), _dtype(location.name, info.dtype), ())
        for file in headers
        for key, info in sorted(file.tensors.items())
    }
    return Checkpoint(tensors, pickled=False)


def _of_variant(filename: str, variant: str | None) -> str:
    """Return the name that save_pretrained gives a file of a variant, such as model.fp16.safetensors."""
    stem, _, suffix = filename.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else filename


def _weight_files(entry: Path) -> list[str]:
    """Return the names of the files that an index lists, or that of the one file of weights."""
    if entry.suffix != ".json":
        return [entry.name]
    weight_map = read_json(entry).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise FxshardError(f"{entry} needs a weight_map that names files in its folder. Download it again.")
    return sorted(set(names))


def _open(paths: list[Path]) -> Checkpoint:
    tensors: dict[str, LazyTensor] = {}
    for path in paths:
        tensors |= _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
    return Checkpoint(tensors, pickled=paths[0].suffix != ".safetensors")


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    try:
        file = safe_open(path, framework="pt")
    except (SafetensorError, OSError, RuntimeError) as error:
        raise FxshardError(
            f"{path} is truncated or damaged: {first_line(error)} Download or copy it again."
        ) from error
    slices = {key: file.get_slice(key) for key in sorted(file.keys())}
    return {
        key: deferred(entry.get_shape(), _dtype(str(path), entry.get_dtype()), partial(file.get_tensor, key))
        for key, entry in slices.items()
    }


def _open_pickle(path: Path) -> dict[str, LazyTensor]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=_can_be_mapped(path))
        return {key: from_tensor(value) for key, value in state.items() if isinstance(value, torch.Tensor)}
    except Exception as error:  # unpickling fails in many ways
        raise FxshardError(
            f"{path} is truncated or damaged, or holds code as well as tensors, which is never run. "
            "Download it again, or convert it to safetensors."
        ) from error


def _can_be_mapped(path: Path) -> bool:
    """Return whether a file can be mapped. Those from before torch 1.6 can only be read whole."""
    return path.suffix == ".safetensors" or zipfile.is_zipfile(path)


def _dtype(name: str, code: str) -> torch.dtype:
    if code not in _DTYPES:  # the other floats of eight bits and fewer
        raise quantised_error(name, code)
    return _DTYPES[code]
