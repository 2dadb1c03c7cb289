"""A model's configs and tensors in the form that transformers and peft store them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from fxshard.core.errors import FxshardError, first_line
from fxshard.frontend.hf_private import revert_weight_conversion, saved_together
from fxshard.frontend.load.meta_model import meta_copy
from fxshard.frontend.load.tied_weights import aliases, always_says_tied, head_name


def write_configs(folder: Path, meta_model: PreTrainedModel) -> nn.Module:
    """Write config.json and the like, and return a copy of the meta model that has that config."""
    model = meta_copy(meta_model)
    config = model.config
    dtypes = Counter(weight.dtype for weight in model.parameters() if weight.is_floating_point())
    # `half()` and `to()` leave the config's dtype stale.
    if dtypes and f"torch.{str(config.dtype).removeprefix('torch.')}" not in map(str, dtypes):
        config.dtype = dtypes.most_common(1)[0][0]
    config.architectures = [type(model).__name__]
    head = head_name(model)
    stands_alone = head is not None and aliases(model).get(head) == [head]
    if stands_alone and getattr(config, "tie_word_embeddings", False) and not always_says_tied(config):
        config.tie_word_embeddings = False
    try:
        if model.is_remote_code():
            custom_object_save(model, folder, config=cast(dict, config))  # it takes either
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    except ValueError as error:
        raise FxshardError(
            f"transformers won't save these settings: {first_line(error)} "
            "Mend the model's config or generation_config."
        ) from error
    return model


def stored_form(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors under a checkpoint's keys. Each waits only for those that are fused with it."""
    keys = _keys_to_store(model)
    named = (
        (key, tensor.clone() if repeat else tensor)  # safetensors refuses shared memory
        for name, tensor in tensors
        for repeat, key in enumerate(keys[name])
    )
    if not isinstance(model, PreTrainedModel):
        yield from named
        return
    labels = saved_together(model, [key for group in keys.values() for key in group])
    sizes = Counter(labels.values())
    waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in named:
        label = labels[key]
        waiting[label][key] = tensor
        if len(waiting[label]) == sizes[label]:
            yield from revert_weight_conversion(model, waiting.pop(label)).items()


def write_adapter(folder: Path, meta_model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Let peft write its own files, from the few tensors that it will ask for."""
    from peft import get_peft_model_state_dict  # optional, and present wherever there is an adapter

    model: Any = meta_copy(meta_model)
    state, names = model.state_dict(keep_vars=True), aliases(model)
    asked = {
        id(tensor)
        for adapter in model.peft_config
        for tensor in get_peft_model_state_dict(model, dict(state), adapter).values()
    }
    for name, tensor in tensors:
        # Some methods store what they compute from an adapter's tensors, not the tensors themselves.
        if id(state[name]) in asked or not model.peft_config.keys().isdisjoint(name.split(".")):
            state |= dict.fromkeys(names[name], tensor)
    model.save_pretrained(str(folder), state_dict=state)


def _keys_to_store(model: nn.Module) -> dict[str, list[str]]:
    """Return, for each tensor, those of its names that loading won't fill by tying."""
    state = model.state_dict()
    retied = model.get_expanded_tied_weights_keys(True) if isinstance(model, PreTrainedModel) else {}
    return {
        first: [name for name in group if retied.get(name) not in group and name in state] or [first]
        for first, group in aliases(model).items()
        if first in state
    }
