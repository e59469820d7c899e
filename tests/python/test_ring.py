import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("ranks", "scenario", "survivors"),
    [(2, "compare", 2), (3, "compare", 3), (3, "lose_a_rank", 2)],
)
def test_real_processes_over_loopback(ranks, scenario, survivors):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", f"--nproc-per-node={ranks}"]
    done = subprocess.run(
        [*torchrun, Path(__file__).with_name("ring_worker.py"), scenario],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("passed") == survivors
