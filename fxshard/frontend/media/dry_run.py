"""Asks a model how many tokens it makes of images or sounds, by running it without its weights."""

import inspect
import re
from itertools import product
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fxshard.core import torch_private
from fxshard.frontend.hf_private import is_experts_module
from fxshard.frontend.media.prompts import PREFIXES, attends_across, has_places, least_seq, tied_to_text
from fxshard.frontend.signatures import forward_parameters
from fxshard.frontend.trace.aliases import Tree
from fxshard.frontend.trace.prepare_model import copy_without_tensors

_FEW_TOKENS = 2
_FEATURES_NAMED = re.compile(r"features: (\d+)")  # in transformers' complaint that tokens do not match them


class _ReadingZeros(torch_private.TorchDispatchMode):
    """Puts zeros for the fake operands of an op that needs values, such as indexing by a mask."""

    def __torch_dispatch__(self, op: Tree, types: Tree, args: Tree = (), kwargs: Tree = None) -> Tree:
        try:
            return op(*args, **kwargs or {})
        except torch_private.FAKE_VALUE_ERRORS:
            args, kwargs = torch_private.tree_map_only(
                torch_private.FakeTensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), (args, kwargs or {})
            )
            return op(*args, **kwargs)


class DryRun:
    """A copy of a model whose weights are fake tensors on the CPU.

    Only ops that meet a fake tensor are faked. So grids and masks keep their values, and the model can read
    them, while all that follows from a weight takes no memory and next to no time.
    """

    def __init__(self, meta_model: PreTrainedModel, kind: str) -> None:
        self.model, self._kind = cast(PreTrainedModel, copy_without_tensors(meta_model).eval()), kind
        mode = torch_private.FakeTensorMode(allow_non_fake_inputs=True)
        for module in self.model.modules():
            if is_experts_module(module):  # whose result has the shape of its input, however that is routed
                vars(module)["forward"] = lambda hidden_states, *_args, **_kwargs: hidden_states
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                with mode:
                    fake = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
                torch_private.set_parameter(module, name, fake)

    @torch.no_grad()
    def tokens(self, media: dict[str, Tensor], per_row: int) -> int:
        """Return the positions that each of a row's `media` takes, or raise if the model refuses them."""
        with torch.random.fork_rng(devices=[]), torch_private.quiet_fake_tensors(), _ReadingZeros():
            if not has_places(self.model, self._kind):
                if per_row > 1 and not attends_across(self.model):
                    raise ValueError("it takes one for each row")
                self._forward(media, 0, per_row)
                return 0
            features = self._encoded(media)
            count = (
                _vectors_in(features) if features is not None else self._counted_by_forward(media, per_row)
            )
        if count == 0 or count % per_row:
            raise ValueError(f"it makes {count} tokens of {per_row} such inputs")
        return count // per_row

    def _encoded(self, media: dict[str, Tensor]) -> object:
        """Return what a method such as `get_image_features` gives, or None if the model has none."""
        for prefix, module in product(PREFIXES[self._kind], (self.model.base_model, *self.model.modules())):
            if encode := getattr(module, f"get_{prefix}_features", None):
                names = inspect.signature(encode).parameters
                if "input_ids" in names:  # it needs the places that are yet to be counted
                    return None
                result = encode(**{name: x for name, x in media.items() if name in names})
                pooled = getattr(result, "pooler_output", None)
                return getattr(result, "last_hidden_state", result) if pooled is None else pooled
        return None

    def _counted_by_forward(self, media: dict[str, Tensor], per_row: int) -> int:
        """Return the vectors that `forward` makes for the text. It names them if they lack places."""
        try:
            self._forward(media, _FEW_TOKENS, per_row)
        except ValueError as error:
            if not (named := _FEATURES_NAMED.search(str(error))):
                raise
            self._forward(media, int(named[1]) // per_row, per_row)
            return int(named[1])
        return _FEW_TOKENS * per_row

    def _forward(self, media: dict[str, Tensor], tokens: int, per_row: int) -> None:
        ids = torch.ones(1, max(least_seq(tokens, per_row), _FEW_TOKENS), dtype=torch.long)
        inputs, _ = tied_to_text(self.model, self._kind, media, tokens, per_row, ids)
        if "decoder_input_ids" in forward_parameters(self.model):
            inputs["decoder_input_ids"] = ids
        self.model(**inputs)


def _vectors_in(features: object) -> int:
    return sum(x.shape[:-1].numel() for x in torch_private.tree_leaves(features))
