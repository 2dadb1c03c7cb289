"""python -m benchmarks.zoo [TYPE ...]

Without types this sweeps all of them and rewrites docs/models.md. Run again on the same code, it goes on
where it stopped. With types it only prints. JOBS sets how many run at a time, and TRACEBACKS=1 prints those
too. It exits with 1 if a result is wrong or anything crashes.
"""

import os
import sys
import tempfile
import warnings

import torch
import transformers

from benchmarks.zoo.journal import Journal
from benchmarks.zoo.model_types import model_types
from benchmarks.zoo.page import headline, write_results
from benchmarks.zoo.rows import Row
from benchmarks.zoo.trial import trial
from benchmarks.zoo.workers import run_trials


def show(row: Row) -> None:
    words = [outcome.word for outcome in row.outcomes]
    share = "" if row.fullest_share is None else f"{row.fullest_share:.0%}"
    print(row.model_type, row.task, share, *words, f"{row.cpu_seconds:.1f} s", sep="\t")
    for cause in row.causes:
        print(f"    {cause}")
    sys.stdout.flush()


def main(only: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    tasks = {model_type: head.task for model_type, head in model_types().items()}
    if unknown := [name for name in only if name not in tasks]:
        sys.exit(f"transformers has no head for {', '.join(unknown)}.")
    journal = None if only else Journal()
    rows = journal.rows() if journal else {}
    if journal and rows:
        print(f"{len(rows)} rows are kept in {journal.path}. Delete it to start anew.", flush=True)
    left = {name: tasks[name] for name in only or tasks if name not in rows}
    if len(left) > 10:
        trial("llama", "causal-lm")  # loads and works out what every fork would
    for row in run_trials(left, jobs=int(os.environ.get("JOBS", 2))):
        show(row)
        rows[row.model_type] = row
        if journal:
            journal.add(row)
    table = [rows[name] for name in sorted(rows)]
    if not only:
        write_results(table)
        print(headline(table))
        print("No match:", *(row.model_type for row in table if not row.matches))
    print(f"{sum(row.cpu_seconds for row in table) / 60:.1f} CPU-minutes")
    return any(row.is_a_fault for row in table)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # or the sweep's traces would push out the user's own
        os.environ["FXSHARD_CACHE"] = cache
        sys.exit(main(sys.argv[1:]))
