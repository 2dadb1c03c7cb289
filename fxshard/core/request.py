"""What a user asked for, checked and in canonical spelling."""

from dataclasses import dataclass
from typing import NamedTuple

from fxshard.core.cluster import Cluster

ALL_LINEAR = "all-linear"  # PEFT's word for every linear module but the output head
FRAMES_PER_SECOND = 100  # in which a sound's length is counted
FILE_OPTIONS = ("revision", "subfolder", "variant")  # those of `Loading` that choose among a model's files


@dataclass(frozen=True)
class Workload:
    """The largest call that a plan budgets memory and time for."""

    mode: str = "infer"  # infer, train, generate
    loop: str = "train_step"  # train_step, backward
    batch: int = 8
    seq: int = 512
    new_tokens: int = 128
    beams: int = 1
    dtype: str | None = None  # float32, float16, bfloat16, float64; None keeps the model's own
    autocast: str | None = None  # mixed precision: float16 or bfloat16 compute on the weights' dtype
    optimizer: str = "adamw"  # adamw, sgd, adafactor
    task: str | None = None
    # Whether the optimizer keeps float32 weights and state behind half-precision ones. Planning settles None.
    master_weights: bool | None = None
    # What each row has beside text. These stay None for other tasks, and where an example settles them.
    images: int | None = None
    image_size: int | None = None  # a side, in pixels
    sounds: int | None = None
    sound_frames: int | None = None
    padded: bool = True  # whether rows may have padding, for which attention needs a mask

    @property
    def media_per_row(self) -> int:
        return self.images or self.sounds or 0

    @property
    def media_size(self) -> int | None:
        return self.image_size or self.sound_frames


class Chunking(NamedTuple):
    """What runs in chunks of positions, in a call that has enough of them."""

    loss: bool = False
    mlps: bool = False
    trainable: frozenset[str] = frozenset()  # the weights whose gradients the chunks add up


NO_CHUNKING = Chunking()


@dataclass(frozen=True)
class Pins:
    """The choices that the user made; the search makes those left at None."""

    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    microbatches: int | None = None
    recompute: str | None = None  # none, full
    zero: int | None = None
    widths: tuple[int, ...] = ()  # of the stages, if they differ. `tp` is then None, and `pp` their number.
    idle: int | None = None
    expert_parallel: bool | None = None  # whether the replicas divide the experts of a mixture
    sequence_parallel: bool | None = None  # whether a tensor group divides its activations by position
    cp: int | None = None
    schedule: str | None = None  # 1f1b, interleaved, zero-bubble

    @property
    def chosen(self) -> dict[str, object]:
        """The pins that are set, by the names of their options."""
        pins = vars(self) | {"tp": self.widths or self.tp, "widths": None}
        if self.widths:  # they say how many stages there are
            del pins["pp"]
        return {name: pin for name, pin in pins.items() if pin is not None}

    @property
    def has_degrees(self) -> bool:
        """Whether a degree is pinned. Unless given, no GPU is then idle, widths are equal and `cp` is 1."""
        return bool(self.tp or self.pp or self.dp or (self.cp or 1) > 1)

    def replicas(self, gpus: int) -> int | None:
        """Return the `dp` that the pins leave on so many GPUs, or None if that is open."""
        replica_gpus = (sum(self.widths) or (self.tp or 0) * (self.pp or 0)) * (self.cp or 1)
        return (gpus - (self.idle or 0)) // replica_gpus if replica_gpus else self.dp


@dataclass(frozen=True)
class Loading:
    """Which files the model comes from, and what is changed as it is opened. A token has no place here."""

    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    attn_implementation: str | dict[str, str] | None = None  # one for all, or one for each sub-config
    num_labels: int | None = None
    lora: int | dict[str, object] | None = None  # a rank, or the fields of a PEFT config
    lora_targets: tuple[str, ...] = ()
    quantize: str | None = None  # nf4, int8

    @property
    def chosen(self) -> dict[str, object]:
        """The options that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value}


@dataclass(frozen=True)
class Request:
    """Everything that a plan is made from, apart from the model."""

    cluster: Cluster
    workload: Workload
    pins: Pins = Pins()
    objective: str = "comm"  # comm, time, memory
    slack: float = 0.1  # how much slower than the fastest a plan for `comm` may be
    trust_remote_code: bool = False
    # The options that were left to their defaults, of: gpu, batch, seq, dtype, task, master_weights, and the
    # fields for images and sounds.
    assumed: tuple[str, ...] = ()
    executor: str = "torchrun"  # what the plan is priced for: torchrun, one-process
    headroom: float = 0.0  # the share of each memory limit to leave free; a stored plan without it left none
    loading: Loading = Loading()
    offload: str = "none"  # none, auto, full
    torch_compile: bool = False  # whether the ranks' graphs run under torch.compile, which is not priced

    @property
    def other_executor(self) -> str:
        return "one-process" if self.executor == "torchrun" else "torchrun"
