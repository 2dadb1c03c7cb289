"""What the sweep finds for one model type."""

from dataclasses import dataclass

YES = "yes"
IN_FLOAT64 = "in float64"
NOT_DONE = "-"  # by the unsplit model either
NOT_BUILT = "not built"
REFUSED = "refused"
TOO_SLOW = "too slow"
WRONG = "WRONG"
CRASHED = "CRASHED"

COLUMNS = ("Outputs", "Gradients", "Tokens")


@dataclass(frozen=True)
class Outcome:
    """How one comparison ended, and why if it found no match."""

    word: str
    cause: str = ""

    @property
    def matches(self) -> bool:
        return self.word in (YES, IN_FLOAT64)


@dataclass(frozen=True)
class Row:
    """The outcomes for one type, in the order of COLUMNS."""

    model_type: str
    task: str
    outcomes: tuple[Outcome, ...]
    fullest_share: float | None = None  # of the weights, on one rank
    has_given_inputs: bool = False
    keeps_batch_whole: bool = False
    cpu_seconds: float = 0

    @property
    def matches(self) -> bool:
        """Return whether the split model does all that the unsplit one does, with the same results."""
        return self.outcomes[0].matches and all(x.matches or x.word == NOT_DONE for x in self.outcomes)

    @property
    def is_a_fault(self) -> bool:
        return any(outcome.word in (WRONG, CRASHED) for outcome in self.outcomes)

    @property
    def causes(self) -> list[str]:
        """Return each cause once, with the columns that it is for."""
        columns: dict[str, list[str]] = {}
        for column, outcome in zip(COLUMNS, self.outcomes):
            if outcome.cause:
                columns.setdefault(outcome.cause, []).append(column)
        return [
            cause if len(names) == len(COLUMNS) else f"{', '.join(names)}: {cause}"
            for cause, names in columns.items()
        ]


def failed_row(model_type: str, task: str, word: str, cause: str) -> Row:
    """Return the row of a type for which nothing could be compared."""
    return Row(model_type, task, (Outcome(word, cause),) * len(COLUMNS))
