"""The model types that the installed transformers has a head for, and the task that each is tried for."""

from typing import NamedTuple

from transformers.models.auto import modeling_auto

from fxshard.frontend.load.tasks import AUDIO_TEXT, IMAGE_TEXT, TASKS

# A type is tried for the first of these tasks that it has a class for.
_TASK_ORDER = (
    IMAGE_TEXT, AUDIO_TEXT, "seq2seq", "masked-lm", "ctc", "speech-seq2seq", "causal-lm", "image",
    "audio-classify", "classify", "token-classify", "question-answering", "multiple-choice",
)  # fmt: skip


class Head(NamedTuple):
    task: str
    class_name: str


def model_types() -> dict[str, Head]:
    """Return the head of each type, in the order of their names."""
    heads: dict[str, Head] = {}
    for task in _TASK_ORDER:
        for model_type, names in getattr(modeling_auto, TASKS[task].table).items():
            heads.setdefault(model_type, Head(task, names if isinstance(names, str) else names[0]))
    return dict(sorted(heads.items()))
