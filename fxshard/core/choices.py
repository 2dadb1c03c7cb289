"""The values that an option may take, whether it is typed or read from a saved plan."""

from collections.abc import Iterator

# Each is far above any real job, and refuses a slip of the finger before it costs minutes.
MAX_GPUS = 2**14
MAX_BATCH = 2**20
MAX_TOKENS = 2**24
MAX_BEAMS = 2**10
MAX_IMAGES = 2**10
MAX_IMAGE_SIZE = 2**13
MAX_LAPS = 2**6
MAX_LABELS = 1_000_000
MAX_LORA_RANK = 2**16
MAX_MEMORY_BYTES = 2**50
MAX_SLACK = 100.0

# The options that count something, each with its largest value.
COUNTS = {
    "gpus": MAX_GPUS,
    "gpus_per_node": MAX_GPUS,
    "tp": MAX_GPUS,
    "pp": MAX_GPUS,
    "dp": MAX_GPUS,
    "cp": MAX_GPUS,
    "batch": MAX_BATCH,
    "microbatches": MAX_BATCH,
    "seq": MAX_TOKENS,
    "new_tokens": MAX_TOKENS,
    "beams": MAX_BEAMS,
    "image_size": MAX_IMAGE_SIZE,
    "num_labels": MAX_LABELS,
}

# The options that name something, each with its canonical spellings.
WORDS = {
    "mode": ("infer", "train", "generate"),
    "loop": ("train_step", "backward"),
    "dtype": ("float32", "float16", "bfloat16", "float64"),
    "autocast": ("float16", "bfloat16"),
    "optimizer": ("adamw", "sgd", "adafactor"),
    "recompute": ("none", "full"),
    "schedule": ("1f1b", "interleaved", "zero-bubble"),
    "objective": ("comm", "time", "memory"),
    "executor": ("torchrun", "one-process"),
    "offload": ("none", "auto", "full"),
    "quantize": ("nf4", "int8"),
}

# Replicas divide nothing, the optimizer's state, the gradients too, or the weights as well.
ZERO_LEVELS = (0, 1, 2, 3)

DEFAULT_GPUS_PER_NODE = 8
DEFAULT_HEADROOM = 0.05

HALF_DTYPES = ("float16", "bfloat16")

# With master weights the optimizer steps one bucket of tensors at a time, so that only their gradients exist
# in float32. A bucket has at most this many bytes of float32, or else a single tensor.
MASTER_BUCKET_BYTES = 256 * 2**20


def faults_in(settings: object) -> Iterator[str]:
    """Describe each field of a dataclass that has an option's name, and a value which that option refuses."""
    for name, value in vars(settings).items():
        if value is None:
            continue
        if name in WORDS and value not in WORDS[name]:
            yield f"{name} is {value!r}, not one of {', '.join(WORDS[name])}"
        if name in COUNTS and not 1 <= value <= COUNTS[name]:
            yield f"{name} is {value}, not from 1 to {COUNTS[name]:,}"
        if name == "images" and not 0 <= value <= MAX_IMAGES:
            yield f"images is {value}, not from 0 to {MAX_IMAGES:,}"
