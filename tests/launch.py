"""Starts the command line, and scripts under torchrun on loopback."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(*args, **env):
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)} | env
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        text=True,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def finish(job, status=0, timeout=900):
    """Wait for a job and return its output. With a `status` of None, the job may end in any way.

    One that hangs is ended, and its output then says so.
    """
    try:
        output, _ = job.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        job.terminate()  # torchrun then ends its workers
        output = f"{job.communicate()[0]}\nThe job was ended after {timeout} s."
        assert status is None, output[-6000:]
    assert status is None or job.returncode == status, output[-6000:]
    return output


def start_ranks(ranks, *args, **env):
    return start(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *args,
        **env,
    )


def torchrun(ranks, *args, **env):
    return finish(start_ranks(ranks, *args, **env))
