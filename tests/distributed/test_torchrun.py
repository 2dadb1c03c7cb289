import re
import socket
from pathlib import Path

from tests.launch import finish, start, start_ranks, torchrun
from tests.models import build

SCENARIOS = Path(__file__).with_name("scenarios.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_op_rules_between_processes(tmp_path):
    assert torchrun(3, SCENARIOS, tmp_path, "op_rules").count("scenario done") == 3


def test_two_nodes_train_generate_save_and_disagree(tmp_path):
    names = [
        "training",
        "ordinary_loop",
        "frozen_stages",
        "dropout",
        "zero_saving_and_resuming",
        "generation",
        "nodes",
        "own_backward",
        "disagreement",
    ]
    flags = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        start("-m", "torch.distributed.run", *flags, f"--node-rank={n}", SCENARIOS, tmp_path, *names)
        for n in range(2)
    ]
    try:
        assert [finish(node).count("scenario done") for node in nodes] == [2 * len(names)] * 2
    finally:
        for node in nodes:
            node.terminate()


def test_ranks_that_differ_copies_and_random_modules(tmp_path):
    names = ["other_values", "other_weights", "as_an_object", "random_modules"]
    assert torchrun(4, SCENARIOS, tmp_path, *names).count("scenario done") == 4 * len(names)


def test_a_rank_in_a_long_call_into_c_is_not_taken_for_dead(tmp_path):
    assert torchrun(2, SCENARIOS, tmp_path, "holds_the_interpreter").count("scenario done") == 2


def test_host_memory_when_loading_and_the_forecast(tmp_path):
    model = build("llama", hidden_size=768, intermediate_size=2048, num_hidden_layers=6)
    model.save_pretrained(tmp_path, max_shard_size="40MB")
    # Freed tensors then go straight back to the system, so the resident set follows the live ones.
    assert (
        torchrun(4, SCENARIOS, tmp_path, "loading", "costs", MALLOC_MMAP_THRESHOLD_="16384").count(
            "scenario done"
        )
        == 8
    )


def test_two_jobs_at_once_end_soon_after_a_rank_fails(tmp_path):
    jobs = {name: start_ranks(2, SCENARIOS, tmp_path, name) for name in ("dies", "raises")}
    for name, cause in [("dies", r"rank\s*:? 1\b"), ("raises", "because rank 1 raised ZeroDivisionError")]:
        output = finish(jobs[name], status=1)
        assert re.search(cause, output) and "scenario done" not in output
    commands = [path.read_bytes() for path in Path("/proc").glob("[0-9]*/cmdline") if path.exists()]
    assert not any(str(tmp_path).encode() in command for command in commands)


def test_a_rank_that_stops_answering_is_named(tmp_path):
    """Started without torchrun, as ranks on separate machines are: nothing else would end the first."""
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first, second = (start(SCENARIOS, tmp_path, "freezes", RANK=str(rank), **env) for rank in range(2))
    try:
        assert "rank 1 has not answered" in finish(first, status=1)
    finally:
        second.kill()
        second.communicate()
