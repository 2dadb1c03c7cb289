"""Inputs for a model, made from its config, and the lengths that it can take."""

import inspect
import math
from bisect import bisect_left
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from fxshard.core.errors import FxshardError
from fxshard.frontend.hf_private import frame_counter
from fxshard.frontend.host import cpu_as_default
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import MEDIA_TASKS, transformers_model
from fxshard.frontend.media.medium import find_medium, kind_of
from fxshard.frontend.media.prompts import tied_to_text
from fxshard.frontend.signatures import (
    AUDIO_INPUTS,
    forward_parameters,
    input_dtype,
    parts_of,
    positive_setting,
)

IGNORED = -100  # the label of a position without a loss
_MAX_SAMPLES_PER_FRAME = 2**14
_DEFAULT_IMAGE_SIZE = 224  # ImageNet's
_CHOICES = 4  # in each row of a multiple-choice batch; no config says it
# The settings that may limit the length, in the order in which they count.
_LIMITS = ("max_position_embeddings", "max_seq_len")
_ENCODER_LIMITS = (
    "max_encoder_position_embeddings",
    "max_source_positions",
    *_LIMITS,
    "max_target_positions",
)
_DECODER_LIMITS = ("max_decoder_position_embeddings", "max_target_positions", *_LIMITS)


def continues_text(source: Source) -> bool:
    """Return whether a model adds its tokens to the rows that it is given."""
    model = transformers_model(source.meta_model)
    if model is not None and source.task in MEDIA_TASKS:
        return not model.config.is_encoder_decoder
    return source.task == "causal-lm"


def length_limit(source: Source) -> int | None:
    """Return the longest `seq` that the model was made for, or None if its config names none."""
    model = transformers_model(source.meta_model)
    if model is not None and source.task in MEDIA_TASKS:
        return _position_limit(model.get_decoder(), model.config.get_text_config(), _DECODER_LIMITS)
    if model is None or _main_input(model) == "pixel_values":
        return None
    if _main_input(model) in AUDIO_INPUTS:
        return positive_setting(model.config, "max_source_positions")
    if source.task == "causal-lm":
        return _position_limit(model, model.config.get_text_config(), _DECODER_LIMITS)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    return _position_limit(
        encoder, getattr(encoder, "config", model.config).get_text_config(), _ENCODER_LIMITS
    )


def example_length(source: Source, inputs: Mapping[str, object]) -> int | None:
    """Return the `seq` that these inputs stand for, or None where the model has no such length."""
    model = transformers_model(source.meta_model)
    shapes = {
        key: value.shape for key, value in inputs.items() if isinstance(value, Tensor) and value.dim() > 1
    }
    audio = next((shapes[key] for key in AUDIO_INPUTS if key in shapes), None)
    if model is not None and audio is not None and source.task not in MEDIA_TASKS:
        if _fixed_audio_shape(model):
            return length_limit(source)
        count_frames = frame_counter(model)
        return count_frames(audio[1]) if count_frames else audio[1]
    keys = ["input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds"]
    if source.task in ("seq2seq", *MEDIA_TASKS):
        keys.append("labels")
    dim = 2 if source.task == "multiple-choice" else 1  # its rows are [choices, seq]
    return max((shapes[key][dim] for key in keys if len(shapes.get(key, ())) > dim), default=None)


@cpu_as_default()
def example_inputs(
    source: Source,
    *,
    batch: int,
    seq: int,
    labels: bool,
    padded: bool = True,
    images: int = 1,
    image_size: int | None = None,
) -> dict[str, Tensor | bool]:
    """Return a valid batch on the CPU, the same every time. A model without a head gets no labels.

    For the tasks with images or sound beside text, each row has `images` of them. Without an `image_size`
    they are as small as `seq` needs, if the model allows. Rows that can't hold them are longer than `seq`.
    """
    model = transformers_model(source.meta_model)
    if model is None:
        raise _cannot_infer(source, "it is not a transformers model")
    rng = torch.Generator().manual_seed(0)
    if source.task in MEDIA_TASKS:
        per_row = images if kind_of(source) else 0
        made = _media_inputs(source, model, batch, seq, labels, padded, per_row, image_size, rng)
        return _complete(source, model, made)
    parameters = forward_parameters(model)
    inputs: dict[str, Tensor] = {}
    for name in _tower_inputs(model) or [_main_input(model)]:
        if name == "input_ids":
            choices = (_CHOICES,) if source.task == "multiple-choice" else ()
            texts = _text_inputs(source, model, batch * math.prod(choices), seq, padded and seq > 1, rng)
            inputs |= {key: x.view(batch, *choices, seq).clone() for key, x in texts.items()}
        elif name == "pixel_values" and (patches := _image_patches(model, batch, rng)):
            inputs |= patches
        else:
            shape = _image_shape(model) if name == "pixel_values" else _audio_shape(model, name, seq)
            if shape is None or min(shape) < 1:
                raise _cannot_infer(source, f"its config gives no size for {name}")
            inputs[name] = torch.randn(batch, *shape, generator=rng).to(input_dtype(model))
    computes_own_loss = labels and source.task == "base" and "return_loss" in parameters
    labels = labels and not computes_own_loss and (source.task != "base" or "labels" in parameters)
    has_decoder = model.config.is_encoder_decoder and "decoder_input_ids" in parameters
    is_seq2seq = source.task in ("seq2seq", "speech-seq2seq")
    if has_decoder and (is_seq2seq or (source.task == "base" and not labels)):
        inputs["labels" if labels else "decoder_input_ids"] = _target_tokens(source, model, batch, seq, rng)
    elif labels:
        inputs |= _labels(source, model, inputs, batch, seq, rng)
    return _complete(source, model, inputs) | ({"return_loss": True} if computes_own_loss else {})


def _complete(source: Source, model: PreTrainedModel, inputs: dict[str, Tensor]) -> dict[str, Tensor | bool]:
    """Return the inputs if the model needs no others."""
    required = [name for name, argument in forward_parameters(model).items() if _is_required(argument)]
    if missing := [name for name in required if name not in inputs]:
        raise _cannot_infer(source, f"it also needs {', '.join(missing)}")
    return {**inputs}


def _media_inputs(
    source: Source,
    model: PreTrainedModel,
    batch: int,
    seq: int,
    labels: bool,
    padded: bool,
    per_row: int,
    size: int | None,
    rng: torch.Generator,
) -> dict[str, Tensor]:
    """Return rows of text with `per_row` images or sounds in each."""
    medium = find_medium(source, size, per_row, seq) if per_row else None
    seq = max(seq, medium.least_seq(per_row)) if medium else seq
    parameters = forward_parameters(model)
    inputs = (
        _text_inputs(source, model, batch, seq, padded and seq > 1, rng) if "input_ids" in parameters else {}
    )
    is_ignored = inputs.get("attention_mask", torch.ones(())) == 0
    if medium:
        media = medium.inputs(batch, per_row, rng)
        if inputs:
            media, is_placed = tied_to_text(
                model, medium.kind, media, medium.tokens, per_row, inputs["input_ids"]
            )
            is_ignored = is_ignored | is_placed
        inputs |= media
    if model.config.is_encoder_decoder:
        inputs["labels" if labels else "decoder_input_ids"] = _target_tokens(source, model, batch, seq, rng)
    elif labels:
        inputs["labels"] = inputs["input_ids"].masked_fill(is_ignored, IGNORED)
    return inputs


def _tower_inputs(model: PreTrainedModel) -> list[str]:
    """Return the input of each tower of a model that embeds text beside images or sound, as CLIP does.

    A language model that only may be given images has no features of text, and gets an empty list.
    """
    parameters = forward_parameters(model)
    has_towers = hasattr(model, "get_text_features") or "return_loss" in parameters
    names = [name for name in ("input_ids", "pixel_values", *AUDIO_INPUTS) if name in parameters]
    return names if has_towers and "input_ids" in names else []


def _position_limit(module: nn.Module, config: PreTrainedConfig, keys: tuple[str, ...]) -> int | None:
    """Return how many positions a module has, by the first of `keys` that its config sets."""
    limit = positive_setting(config, *keys)
    if limit is None or getattr(config, "position_biased_input", True) is False:  # relative positions only
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
        return max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))
    for name, table in module.named_modules():
        # A position table with a padding row numbers the real positions from the row after it.
        padding = getattr(table, "padding_idx", None)
        weight = getattr(table, "weight", None)
        if "position_embeddings" in name and padding is not None and weight is not None:
            return min(limit, len(weight) - padding - 1)
    return limit


def _text_inputs(
    source: Source, model: PreTrainedModel, batch: int, seq: int, padded: bool, rng: torch.Generator
) -> dict[str, Tensor]:
    """Return tokens and their mask. If `padded`, the last row has one position of padding."""
    config = model.config
    config = config.encoder if "encoder" in config.sub_configs else config.get_text_config()
    ids = _ordinary_tokens(source, config, (batch, seq), rng)
    mask = torch.ones_like(ids)
    if padded:
        position = 0 if continues_text(source) else -1  # prompts are padded on the left
        mask[-1, position] = 0
        pad = getattr(config, "pad_token_id", None)
        if isinstance(pad, int) and 0 <= pad < (positive_setting(config, "vocab_size") or 0):
            ids[-1, position] = pad
    end = getattr(config, "eos_token_id", None)
    if source.task == "classify" and model.config.is_encoder_decoder and isinstance(end, int):
        ids[torch.arange(batch), mask.sum(1) - 1] = end  # these classify the one end token of each row
    if "attention_mask" in forward_parameters(model):
        return {"input_ids": ids, "attention_mask": mask}
    return {"input_ids": ids}


def _target_tokens(
    source: Source, model: PreTrainedModel, batch: int, seq: int, rng: torch.Generator
) -> Tensor:
    config = model.config.decoder if "decoder" in model.config.sub_configs else model.config
    is_past_limit = seq > (length_limit(source) or seq)  # which only a model without tables is asked for
    limit = None if is_past_limit else _position_limit(model.get_decoder(), config, _DECODER_LIMITS)
    return _ordinary_tokens(source, config, (batch, min(seq, limit or seq)), rng)


def _ordinary_tokens(
    source: Source, config: PreTrainedConfig, shape: tuple[int, int], rng: torch.Generator
) -> Tensor:
    """Return random tokens, but no padding, blanks or end tokens: they change what a model does."""
    config = config if hasattr(config, "vocab_size") else config.get_text_config()
    sizes = [
        positive_setting(config, key)
        for key in ("vocab_size", "decoder_vocab_size", "src_vocab_size", "tgt_vocab_size")
    ]
    if not any(sizes):
        raise _cannot_infer(source, "its config gives no vocab_size")
    ordinary = torch.ones(min(filter(None, sizes)), dtype=torch.bool)
    settings, endings = [*vars(config).items()], ("_token_id", "_token_index")
    if source.task in MEDIA_TASKS and (model := transformers_model(source.meta_model)) is not None:
        settings += [setting for part in parts_of(model.config) for setting in vars(part).items()]
        endings = ("_id", "_token_index")  # not all that mark an image are called tokens
    for key, value in settings:
        if key.endswith(endings):
            for token in value if isinstance(value, list) else [value]:
                if isinstance(token, int) and 0 <= token < len(ordinary):
                    ordinary[token] = False
    choices = ordinary.nonzero()[:, 0] if ordinary.any() else torch.arange(len(ordinary))
    return choices[torch.randint(len(choices), shape, generator=rng)]


def _labels(
    source: Source,
    model: PreTrainedModel,
    inputs: dict[str, Tensor],
    batch: int,
    seq: int,
    rng: torch.Generator,
) -> dict[str, Tensor]:
    """Return the arguments from which the task's head computes a loss."""
    config, task = model.config, source.task
    classes = config.num_labels or 0
    if task in ("causal-lm", "masked-lm", "token-classify") and "input_ids" in inputs:
        is_lm = task != "token-classify"
        labels = inputs["input_ids"] if is_lm else torch.randint(classes, (batch, seq), generator=rng)
        return {"labels": labels.masked_fill(inputs.get("attention_mask", torch.ones(())) == 0, IGNORED)}
    if task == "question-answering":
        starts, ends = torch.randint(max(seq - 1, 1), (2, batch), generator=rng).sort(0).values
        return {"start_positions": starts.clone(), "end_positions": ends.clone()}
    if task == "multiple-choice":
        return {"labels": torch.randint(_CHOICES, (batch,), generator=rng)}
    if task == "ctc":  # a repeated label takes two frames
        return {"labels": _ordinary_tokens(source, config, (batch, max(seq // 2, 1)), rng)}
    if task in ("classify", "image", "audio-classify"):
        problem = getattr(config, "problem_type", None)
        if problem == "single_label_classification" or (problem is None and classes > 1):
            return {"labels": torch.randint(classes, (batch,), generator=rng)}
        scores = torch.rand(batch, classes, generator=rng).to(input_dtype(model))
        return {"labels": scores.round() if problem == "multi_label_classification" else scores.squeeze(1)}
    raise _cannot_infer(source, "its head is for no task that fxshard knows, and so are its labels")


def _image_shape(model: PreTrainedModel) -> tuple[int, ...] | None:
    config = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", model.config)
    if hasattr(config, "num_frames"):  # a video
        return None
    # Convolutional networks take any size and name none.
    size = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    return (positive_setting(config, "num_channels") or 3, height, width)


def _image_patches(model: PreTrainedModel, batch: int, rng: torch.Generator) -> dict[str, Tensor]:
    """Return square images as rows of patches, if the model takes them so, and otherwise nothing."""
    config = getattr(model.config, "vision_config", None) or model.config
    count, size = positive_setting(config, "num_patches"), positive_setting(config, "patch_size")
    if (
        not count
        or not size
        or not {"spatial_shapes", "pixel_attention_mask"} <= forward_parameters(model).keys()
    ):
        return {}
    width, side = (positive_setting(config, "num_channels") or 3) * size**2, math.isqrt(count)
    return {
        "pixel_values": torch.randn(batch, count, width, generator=rng).to(input_dtype(model)),
        "pixel_attention_mask": (torch.arange(count) < side**2).int().repeat(batch, 1),
        "spatial_shapes": torch.full((batch, 2), side),
    }


def _audio_shape(model: PreTrainedModel, main_input: str, seq: int) -> tuple[int, ...] | None:
    """Return the shape of the shortest audio that gives the transformer `seq` frames."""
    if main_input not in AUDIO_INPUTS:
        return None
    if fixed := _fixed_audio_shape(model):
        return fixed
    count_frames = frame_counter(model)
    if count_frames is None:
        return None
    length = bisect_left(range((seq + 1) * _MAX_SAMPLES_PER_FRAME), seq, key=count_frames)
    if main_input == "input_values":
        return (length,)
    config = getattr(model.config, "encoder_config", model.config)
    width = positive_setting(config, "feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
    return (length, width * (positive_setting(config, "input_channels") or 1)) if width else None


def _fixed_audio_shape(model: PreTrainedModel) -> tuple[int, int] | None:
    """Return the shape of a spectrogram that must fill a position table exactly, if there is one."""
    bins, frames = (
        positive_setting(model.config, "num_mel_bins"),
        positive_setting(model.config, "max_source_positions"),
    )
    if bins and frames:
        for module in model.modules():
            if isinstance(module, nn.Conv1d):
                frames *= module.stride[0]
        return (bins, frames)
    length = positive_setting(model.config, "max_length")
    return (length, bins) if bins and length else None


def _main_input(model: PreTrainedModel) -> str:
    """Return the name of the main input. Some classes inherit one that their forward doesn't take."""
    arguments = forward_parameters(model)
    candidates = (*_tower_inputs(model), model.main_input_name, "input_ids", "pixel_values", *AUDIO_INPUTS)
    return next((name for name in candidates if isinstance(name, str) and name in arguments), "its input")


def _is_required(argument: inspect.Parameter) -> bool:
    return argument.default is argument.empty and argument.kind not in (
        argument.VAR_POSITIONAL,
        argument.VAR_KEYWORD,
    )


def _cannot_infer(source: Source, reason: str) -> FxshardError:
    return FxshardError(f"Can't infer the inputs of {source.name}: {reason}. Pass example_inputs= in Python.")
