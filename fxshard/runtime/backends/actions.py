"""The pipeline schedule, as lists of actions that the executors and the report read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Action:
    """`forward` or `backward` computes; `send_*` and `recv_*` move that pass's tensors."""

    kind: str
    microbatch: int


# Transfers in one step are posted together, and the stage waits for all of them.
Step = tuple[Action, ...]


def one_f_one_b(stage: int, stages: int, microbatches: int, backward: bool = True) -> list[Step]:
    """A stage's steps. It holds at most `stages - stage` microbatches at once.

    Neighbours that send to each other post the send with the matching receive, so the order is
    safe where a send blocks until it is received and nothing is matched by tags, as on NCCL.
    """
    steps: list[Step] = []
    has_peer = {
        "recv_forward": stage > 0,
        "send_backward": stage > 0,
        "send_forward": stage < stages - 1,
        "recv_backward": stage < stages - 1,
    }

    def add(*wanted: tuple[str, int]) -> None:
        step = tuple(Action(k, m) for k, m in wanted if has_peer.get(k, True) and m < microbatches)
        if step:
            steps.append(step)

    ahead = min(stages - stage - 1, microbatches) if backward else microbatches
    for m in range(ahead):
        add(("recv_forward", m))
        add(("forward", m))
        add(("send_forward", m))
    if not backward:
        return steps
    add(("recv_forward", ahead))
    for m in range(microbatches):
        add(("forward", m + ahead))
        add(("send_forward", m + ahead), ("recv_backward", m))
        add(("backward", m))
        add(("send_backward", m), ("recv_forward", m + ahead + 1))
    return steps


def in_dependency_order(stages: int, microbatches: int, backward: bool = True) -> list[tuple[int, Action]]:
    """Every stage's computing actions, interleaved so that one thread can run them all."""
    queues = []
    for stage in range(stages):
        steps = one_f_one_b(stage, stages, microbatches, backward)
        queues.append([step[0] for step in reversed(steps) if step[0].kind in ("forward", "backward")])
    done: dict[tuple[int, Action], None] = {}
    while any(queues):
        for stage in reversed(range(stages)):
            if queues[stage]:
                action = queues[stage][-1]
                source = stage - 1 if action.kind == "forward" else stage + 1
                if not 0 <= source < stages or (source, action) in done:
                    done[stage, queues[stage].pop()] = None
    return list(done)
