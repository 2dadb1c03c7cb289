"""The tasks, and which one a config or a module is for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from fxshard.core.errors import FxshardError, first_line
from fxshard.frontend.hf_private import supports
from fxshard.frontend.load.config import remote_class_of, remote_code_error
from fxshard.frontend.load.hub import Location
from fxshard.frontend.signatures import AUDIO_INPUTS, forward_parameters


@dataclass(frozen=True)
class Task:
    """Where transformers keeps the classes for one task."""

    auto: str  # the Auto class
    table: str  # transformers' table of the classes that it opens
    peft_type: str | None = None  # PEFT's task_type; without one, its model passes every call on as it is


# A model's own class, or an Auto class. transformers gives the two no common type.
ModelClass = Any

IMAGE_TEXT, AUDIO_TEXT = MEDIA_TASKS = ("image-text-to-text", "audio-text-to-text")

# Where a class or a config suits several tasks, the first wins.
TASKS = {
    IMAGE_TEXT: Task("AutoModelForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"),
    AUDIO_TEXT: Task("AutoModelForMultimodalLM", "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES"),
    "speech-seq2seq": Task("AutoModelForSpeechSeq2Seq", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"),
    "seq2seq": Task("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES", "SEQ_2_SEQ_LM"),
    "ctc": Task("AutoModelForCTC", "MODEL_FOR_CTC_MAPPING_NAMES"),
    "masked-lm": Task("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING_NAMES"),
    "causal-lm": Task("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "CAUSAL_LM"),
    "image": Task("AutoModelForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"),
    "audio-classify": Task("AutoModelForAudioClassification", "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES"),
    "classify": Task(
        "AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES", "SEQ_CLS"
    ),
    "token-classify": Task(
        "AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES", "TOKEN_CLS"
    ),
    "question-answering": Task(
        "AutoModelForQuestionAnswering", "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES", "QUESTION_ANS"
    ),
    "multiple-choice": Task("AutoModelForMultipleChoice", "MODEL_FOR_MULTIPLE_CHOICE_MAPPING_NAMES"),
    "base": Task("AutoModel", "MODEL_MAPPING_NAMES"),
}
# These keep the head that they were pretrained with, or have none. Any other head is for the user's labels.
PRETRAINED_TASKS = (*MEDIA_TASKS, "speech-seq2seq", "seq2seq", "masked-lm", "causal-lm", "base")


def check_task(task: str | None) -> None:
    if task is not None and task not in TASKS:
        raise FxshardError(f"Unknown task {task!r}. Choose from: {', '.join(sorted(TASKS))}.")


def transformers_model(module: nn.Module) -> PreTrainedModel | None:
    """Return the transformers model that `module` is, or wraps with PEFT, or else None."""
    unwrap = getattr(type(module), "get_base_model", None)
    inner = unwrap(module) if unwrap else module
    return inner if isinstance(inner, PreTrainedModel) else None


def task_of_module(module: nn.Module, task: str | None) -> str | None:
    """Return the task that a module's class is for, and refuse a `task` that contradicts it."""
    model = transformers_model(module)
    if model is None:
        return None
    suited = [name for cls in type(model).__mro__ for name in _tasks_of(cls.__name__, model.config)]
    if suited == ["multiple-choice"]:
        suited.append("base")  # which programs may name, since it served before there was that task
    if task and task not in suited and not set(suited) <= set(MEDIA_TASKS):  # those serve for text alone too
        raise FxshardError(
            f"{type(model).__name__} is a module for the task {suited[0]}, not {task}. "
            "Leave task out, or pass the model's name to get another head."
        )
    return task or next(iter(suited), "base")


def choose_class(
    name: str, config: PreTrainedConfig, task: str | None, trust_remote_code: bool, planned: str | None
) -> tuple[str, ModelClass]:
    """Return the task and the class to build: the model's own if that is known, or an Auto class.

    Where the config names no class, the task that a saved plan has found, `planned`, comes first.
    """
    remote = getattr(config, "auto_map", None) or {}
    architecture = str(next(iter(config.architectures or ()), ""))
    suited = _tasks_of(architecture, config)
    named_class = None if trust_remote_code and remote else _named_class(architecture, config)
    if named_class and task and task in suited:
        return task, named_class
    # A head that only pretraining uses gives way to the model's usual one.
    if named_class and not task and not architecture.endswith("ForPreTraining"):
        return next(iter(suited), "base"), named_class
    offered = [key for key, entry in TASKS.items() if entry.auto in remote or _is_built_in(key, config)]
    if {"text_config", "vision_config"} <= config.sub_configs.keys() and "image" in offered:
        suited.append("base")  # a model with two towers, of which the image classifier has only one
    task = task or next((key for key in [planned, *suited, *offered] if key in offered), None)
    if task is None or task not in offered:
        fix = f"Its tasks are: {', '.join(sorted(offered))}." if offered else "Build it and pass the module."
        raise FxshardError(f"{name} ({config.model_type}) has no model for the task {task or 'base'}. {fix}")
    if not trust_remote_code and not _is_built_in(task, config):
        raise remote_code_error(name)
    return task, auto_class(task, config)


def with_own_code(name: str, location: Location, config: PreTrainedConfig, cls: ModelClass) -> ModelClass:
    """Return the class in a model's own Python files that an Auto class would open, or else `cls`.

    The Auto class would take them from the hub's default branch, and without the token.
    """
    reference = (getattr(config, "auto_map", None) or {}).get(cls.__name__)
    if issubclass(cls, PreTrainedModel) or not reference:
        return cls
    try:
        own: ModelClass = remote_class_of(location, reference)
        if not supports(cls, config):
            cls.register(type(config), own, exist_ok=True)
        own.register_for_auto_class(cls)
    except Exception as error:  # the model's code may fail in any way
        raise FxshardError(f"Can't load the code of {name}: {first_line(error)} Check auto_map.") from error
    return add_generation_mixin_to_remote_model(own) if issubclass(own, PreTrainedModel) else cls


def task_of_adapter(config: PreTrainedConfig, settings: Mapping[str, object]) -> str | None:
    """Return the task that a saved adapter's settings name, or None if the base model's own will do."""
    peft_type, mapping = settings.get("task_type"), settings.get("auto_mapping")
    if isinstance(mapping, dict):  # PEFT notes the class where it has no task_type
        tasks = _tasks_of(str(mapping.get("base_model_class")), config)
    elif peft_type == "FEATURE_EXTRACTION":
        tasks = ["base"]
    else:
        tasks = [key for key, task in TASKS.items() if peft_type and task.peft_type == peft_type]
    remote = getattr(config, "auto_map", None) or {}
    return next((key for key in tasks if TASKS[key].auto in remote or _is_built_in(key, config)), None)


def auto_class(task: str, config: PreTrainedConfig) -> ModelClass:
    """Return the Auto class that opens a config for a task."""
    return getattr(transformers, _entry(task, config).auto)


def _entry(task: str, config: PreTrainedConfig) -> Task:
    """Return where a config's class for a task is kept. Those for audio share two other tables."""
    is_elsewhere = task == AUDIO_TEXT and config.model_type not in getattr(modeling_auto, TASKS[task].table)
    return TASKS["seq2seq" if is_elsewhere else task]


def _is_built_in(task: str, config: PreTrainedConfig) -> bool:
    return supports(auto_class(task, config), config) and _takes_its_media(task, config)


def _takes_its_media(task: str, config: PreTrainedConfig) -> bool:
    """Return whether a config's class for a task has arguments for the task's sound."""
    if task != AUDIO_TEXT:
        return True
    class_name = getattr(modeling_auto, _entry(task, config).table).get(config.model_type, "")
    cls = _named_class(class_name, config)
    names = forward_parameters(cls).keys() if cls else set()
    return "input_ids" in names and bool(names & set(AUDIO_INPUTS))


def _named_class(architecture: str, config: PreTrainedConfig) -> type | None:
    """Return the class of transformers that a config names as its architecture, if it suits."""
    cls = getattr(transformers, architecture, None) if architecture.isidentifier() else None
    suits = isinstance(cls, type) and issubclass(cls, PreTrainedModel) and cls.config_class is type(config)
    return cls if suits else None


def _tasks_of(class_name: str, config: PreTrainedConfig) -> list[str]:
    """Return the tasks that a class is for, in the order of TASKS."""
    remote = getattr(config, "auto_map", None) or {}
    suited = []
    for key in TASKS:
        task = _entry(key, config)
        entries = getattr(modeling_auto, task.table).values()
        listed = any(class_name in ((entry,) if isinstance(entry, str) else entry) for entry in entries)
        # Classes from elsewhere are in no table, but follow the naming: AutoModelForCTC opens *ForCTC.
        suffix = task.auto.removeprefix("AutoModel")
        named = bool(suffix) and class_name.endswith(suffix)
        is_remote = str(remote.get(task.auto)).endswith(f".{class_name}")
        if (listed or named or is_remote) and _takes_its_media(key, config):
            suited.append(key)
    if IMAGE_TEXT in suited and class_name.endswith("ForCausalLM") and len(config.sub_configs) == 0:
        suited.sort(key=IMAGE_TEXT.__eq__)  # the language model of one that reads images, which is listed too
    return suited


def head_names(meta_model: nn.Module) -> list[str] | None:
    """Return the modules with weights that a task adds to the base model."""
    model = transformers_model(meta_model)
    if model is None or model.base_model is model:
        return None
    children = model.named_children()
    return [name for name, x in children if x is not model.base_model and any(True for _ in x.parameters())]
