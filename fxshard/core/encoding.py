"""The encodings in which a frozen weight can be stored."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Encoding:
    """How a weight is quantised."""

    kind: str
    block: tuple[int, ...] = ()  # the elements that share a scale
