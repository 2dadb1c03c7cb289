"""A model as the rest of fxshard sees it: a structure without weights, and a way to read them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from fxshard.core.encoding import Encoding
from fxshard.core.plan import Finding
from fxshard.core.ranges import Ranges
from fxshard.frontend.load.hooks import UserHook

# (parameter name, dim, ranges) -> those ranges of that dimension side by side, or all for dim None.
# The result is contiguous, has the meta model's dtype, and shares memory with nothing.
Reader = Callable[[str, int | None, Ranges], torch.Tensor]


@dataclass(frozen=True)
class Source:
    """An opened model, whichever way it was given."""

    name: str
    # Our own copy. Parameters are on the meta device, with their ties, dtypes and requires_grad;
    # buffers and plain tensor attributes are real, on the CPU.
    meta_model: torch.nn.Module
    read: Reader | None  # None when it was opened for planning alone
    task: str | None  # None for a module that is not a transformers model
    loadable: bool  # `name` opens it again
    hooks: tuple[UserHook, ...] = ()  # the meta model has only those that are traced
    # The weights that are kept quantised. The meta model has them as frozen floats, and `read` decodes them.
    encodings: Mapping[str, Encoding] = field(default_factory=dict)
    read_encoded: Reader | None = None  # gives a shard of one of those as its flat tensor of bytes
    findings: tuple[Finding, ...] = ()  # what a plan should say about how the weights were loaded
    processor: Mapping[str, object] | None = None  # the saved settings for its images or its sound
