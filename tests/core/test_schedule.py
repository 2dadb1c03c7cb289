import pytest

from fxshard.runtime.backends.actions import in_dependency_order, one_f_one_b

PEER = {"send_forward": 1, "recv_backward": 1, "send_backward": -1, "recv_forward": -1}


def runs_to_the_end(schedules):
    """As on NCCL: a send blocks until it is received, and two ranks' transfers match by order alone."""
    queues = [[list(step) for step in steps] for steps in schedules]
    while any(queues):
        moved = False
        for stage, queue in enumerate(queues):
            for action in list(queue[0]) if queue else ():
                if action.kind.startswith("send"):
                    peer = queues[stage + PEER[action.kind]]
                    waiting = [
                        a
                        for a in (peer[0] if peer else ())
                        if a.kind.startswith("recv") and PEER[a.kind] == -PEER[action.kind]
                    ]
                    if not waiting:
                        continue
                    assert (waiting[0].kind[4:], waiting[0].microbatch) == (
                        action.kind[4:],
                        action.microbatch,
                    )
                    peer[0].remove(waiting[0])
                elif action.kind.startswith("recv"):
                    continue
                queue[0].remove(action)
                moved = True
            if queue and not queue[0]:
                queue.pop(0)
                moved = True
        if not moved:
            return False
    return True


@pytest.mark.parametrize("backward", [True, False])
def test_no_deadlock_when_every_send_blocks(backward):
    for stages in range(1, 9):
        for microbatches in range(1, 11):
            assert runs_to_the_end([one_f_one_b(s, stages, microbatches, backward) for s in range(stages)])


def test_the_same_schedule_deadlocks_if_its_transfers_are_posted_singly():
    assert not runs_to_the_end(
        [[(action,) for step in one_f_one_b(s, 2, 3) for action in step] for s in range(2)]
    )


def test_a_stage_holds_no_more_microbatches_than_are_budgeted():
    held, most = [0] * 4, [0] * 4
    for stage, action in in_dependency_order(4, 7):
        held[stage] += 1 if action.kind == "forward" else -1
        most[stage] = max(most[stage], held[stage])
    assert (most, held) == ([4, 3, 2, 1], [0] * 4)
