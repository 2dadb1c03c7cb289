"""Settle which weights of an opened model are kept quantised, and give it the readers of their shards."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from fxshard.core.encoding import BITSANDBYTES_KINDS, Encoding
from fxshard.core.errors import FxshardError
from fxshard.core.ops.decoding import bitsandbytes_functions, decode
from fxshard.core.plan import Finding
from fxshard.core.ranges import Ranges
from fxshard.frontend.host import cpu_as_default
from fxshard.frontend.load.lazy_tensor import LazyTensor
from fxshard.frontend.load.quantised.packed import is_packed, joint_encoding, read_packed
from fxshard.frontend.load.quantised.quantise import quantise
from fxshard.frontend.load.quantised.targets import requested_encodings
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tied_weights import aliases


@dataclass(frozen=True)
class Published:
    """The weights that come quantised."""

    encodings: Mapping[str, Encoding]
    converted: tuple[str, ...] = ()  # these are rearranged on loading, which their blocks don't survive


def published_in(source: Source, tensors: Mapping[str, LazyTensor]) -> Published:
    """Return how the tensors that a model's weights are read from are quantised."""
    names = aliases(source.meta_model)
    encodings, converted = {}, []
    for name, _ in source.meta_model.named_parameters():
        tensor = next((tensors[key] for key in names[name] if key in tensors), None)
        if tensor is not None and is_packed(tensor):
            if encoding := joint_encoding(tensor):
                encodings[name] = encoding
            else:
                converted.append(name)
    return Published(encodings, tuple(converted))


def with_encodings(
    source: Source,
    tensors: Mapping[str, LazyTensor],
    published: Published,
    quantize: str | None,
    trains_base: bool,
) -> Source:
    """Return the model with its quantised weights frozen, and read from `tensors` if it has a reader.

    `trains_base` says that the plan is for training, and that there are no adapters to train.
    """
    requested = requested_encodings(source.meta_model, source.task, quantize) if quantize else {}
    if quantize and not requested:
        raise FxshardError(
            f"{source.name} has no linear or expert weights to quantise besides its output head. "
            "Leave quantize out."
        )
    stored = published.encodings
    # Quantising again costs accuracy, so it is done only where it saves memory.
    anew = {name: x for name, x in requested.items() if name not in stored or x.bits < stored[name].bits}
    encodings = {} if trains_base and not quantize else {**stored, **anew}
    for name in encodings:
        source.meta_model.get_parameter(name).requires_grad_(False)
    findings = _findings(published, anew, quantize, trains_base)
    source = replace(source, encodings=encodings, findings=findings)
    return _with_readers(source, tensors, stored, anew) if source.read and (stored or anew) else source


def _with_readers(
    source: Source,
    tensors: Mapping[str, LazyTensor],
    stored: Mapping[str, Encoding],
    anew: Mapping[str, Encoding],
) -> Source:
    encodings, read_floats = {**stored, **anew}, source.read
    assert read_floats is not None
    if any(encoding.kind in BITSANDBYTES_KINDS for encoding in encodings.values()):
        bitsandbytes_functions()  # if it is missing, say so before any weight is read
    dtypes = {name: weight.dtype for name, weight in source.meta_model.named_parameters()}

    @cpu_as_default()
    def read_encoded(name: str, dim: int | None, ranges: Ranges) -> Tensor:
        if name in anew:
            return quantise(tensors[name], dtypes[name], anew[name], dim, ranges)
        return read_packed(tensors[name], stored[name], dim, ranges)

    def read(name: str, dim: int | None, ranges: Ranges) -> Tensor:
        if name not in encodings:
            return read_floats(name, dim, ranges)
        data = read_encoded(name, dim, ranges)
        return decode(data, encodings[name], tensors[name].shape, dim, ranges, dtypes[name])

    return replace(source, read=read, read_encoded=read_encoded)


def _findings(
    published: Published, anew: Mapping[str, Encoding], quantize: str | None, trains_base: bool
) -> tuple[Finding, ...]:
    stored, findings = published.encodings, []
    kinds = " and ".join(sorted({encoding.kind for encoding in stored.values()}))
    if trains_base and quantize:
        message = (
            "Quantised weights are frozen, so only the others are trained, such as norms and embeddings. "
            "Add --lora 16 to train adapters."
        )
        findings.append(Finding("frozen-weights", message))
    elif trains_base and stored:
        message = (
            f"The checkpoint has {len(stored):,} weights in {kinds}, which can't be trained, so they are "
            "decoded on loading and priced as floats. With --lora 16 they stay as they are stored."
        )
        findings.append(Finding("dequantised", message))
    if quantize and stored:
        again = len(anew.keys() & stored.keys())
        message = (
            f"The checkpoint has {len(stored):,} weights in {kinds} already. {len(stored) - again:,} stay "
            f"as they are, {again:,} are quantised again to {quantize}, and {len(anew) - again:,} float "
            "weights are quantised."
        )
        findings.append(Finding("already-quantised", message))
    if converted := [name for name in published.converted if name not in anew]:
        message = (
            f"{len(converted):,} quantised weights, such as {converted[0]}, are rearranged on loading in a "
            "way that breaks up their blocks. They are decoded then, and priced as floats."
        )
        findings.append(Finding("dequantised", message))
    return tuple(findings)
