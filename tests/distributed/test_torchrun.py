import re
import socket
from pathlib import Path

import pytest

from tests.launch import finish, start, start_ranks
from tests.models import build

SCENARIOS = Path(__file__).with_name("scenarios.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_one_node(ranks, **env):
    return lambda folder, names: finish(start_ranks(ranks, SCENARIOS, folder, *names, **env), status=None)


def on_two_nodes(folder, names):
    flags = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        start("-m", "torch.distributed.run", *flags, f"--node-rank={n}", SCENARIOS, folder, *names)
        for n in range(2)
    ]
    try:
        return "".join(finish(node, status=None) for node in nodes)
    finally:
        for node in nodes:
            node.terminate()


def with_a_saved_model(folder, names):
    model = build("llama", hidden_size=768, intermediate_size=2048, num_hidden_layers=6)
    model.save_pretrained(folder, max_shard_size="40MB")
    # Freed tensors then go straight back to the system, so the resident set follows the live ones.
    return on_one_node(4, MALLOC_MMAP_THRESHOLD_="16384")(folder, names)


class SharedJob:
    """Runs some scenarios in one job, since ranks are slow to start. After a failure a new job goes on."""

    def __init__(self, launch, ranks, names):
        self.launch, self.ranks, self.names = launch, ranks, names
        self.failures = {}  # by scenario: the job's output, or None if it passed

    def failure_of(self, name, folder):
        if name not in self.failures:
            pending = [later for later in self.names[self.names.index(name) :] if later not in self.failures]
            output = self.launch(folder, pending)
            for scenario in pending:
                has_passed = len(list(folder.glob(f"{scenario}.passed-on-*"))) == self.ranks
                self.failures[scenario] = None if has_passed else output
                if not has_passed:
                    break
        return self.failures[name]


TRAINING = [
    "training",
    "ordinary_loop",
    "outside_losses",
    "losses_through_a_cache",
    "whole_and_thawed_weights",
    "hooks_and_adapters",
    "frozen_stages",
    "experts",
    "dropout",
    "zero_saving_and_resuming",
    "every_keeping",
    "own_backward",
]
JOBS = {
    "three ranks": SharedJob(
        on_one_node(3),
        3,
        [
            "op_rules",
            "whole_weights_stay_alike",
            "collectives_of_pieces",
            "resuming_across_widths",
            "shares_of_positions",
        ],
    ),
    "two nodes": SharedJob(on_two_nodes, 4, [*TRAINING, "generation", "nodes", "disagreement"]),
    "four ranks": SharedJob(
        on_one_node(4),
        4,
        [
            "other_values",
            "calls_on_one_rank",
            "other_weights",
            "as_an_object",
            "random_modules",
            "one_set_of_connections",
            "as_on_nccl",
            "overflow_on_one_rank",
            "master_weights_under_zero",
            "divided_experts",
            "fuller_schedules",
            "experts_for_one_prompt",
            "more_heads_and_rows",
            "fewer_heads_than_ranks",
            "context_groups_divide_the_batch",
            "rows_with_and_without_images",
            "stages_with_their_own_shards",
        ],
    ),
    "two ranks": SharedJob(
        on_one_node(2, FXSHARD_SILENCE_SECONDS="2"),
        2,
        [
            "holds_the_interpreter",
            "slow_save",
            "saving",
            "saving_kept_weights",
            "quantised_pieces",
            "replicas_that_save_differently",
            "tokens_follow_the_first_rank",
            "writes_between_tokens",
            "one_compiled_graph",
            "gradients_keep_their_memory",
            "on_simulated_devices",
            "collectives_overlap",
            "a_call_against_a_barrier",
        ],
    ),
    "memory": SharedJob(
        with_a_saved_model, 4, ["loading", "costs", "a_loss_in_chunks", "memory_of_fuller_schedules"]
    ),
}


@pytest.mark.parametrize(
    ("job", "name"),
    [
        pytest.param(job, name, id=name, marks=pytest.mark.xdist_group(group))
        for group, job in JOBS.items()
        for name in job.names
    ],
)
def test_scenario(job, name, tmp_path):
    output = job.failure_of(name, tmp_path)
    assert output is None, output[-8000:]


def test_two_jobs_at_once_end_soon_after_a_rank_fails(tmp_path):
    jobs = {name: start_ranks(2, SCENARIOS, tmp_path, name) for name in ("dies", "raises")}
    for name, cause in [("dies", r"rank\s*:? 1\b"), ("raises", "because rank 1 raised ZeroDivisionError")]:
        output = finish(jobs[name], status=1)
        assert re.search(cause, output) and not list(tmp_path.glob("*.passed-on-*"))
    commands = [path.read_bytes() for path in Path("/proc").glob("[0-9]*/cmdline") if path.exists()]
    assert not any(str(tmp_path).encode() in command for command in commands)


def test_a_rank_that_stops_answering_is_named(tmp_path):
    """Started as srun does, without torchrun: nothing else would end the first."""
    env = {"GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": "=lo", "SLURM_STEP_NUM_TASKS": "2"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first, second = (
        start(SCENARIOS, tmp_path, "freezes", SLURM_PROCID=str(rank), **env) for rank in range(2)
    )
    try:
        assert "rank 1 has not answered" in finish(first, status=1)
    finally:
        second.kill()
        second.communicate()
