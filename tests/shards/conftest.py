"""This process as rank 0, beside real `fedserve serve` processes as the other ranks."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
from torch.distributed.elastic.rendezvous import RendezvousParameters

from fedserve.kernels.shards.joining import join
from fedserve.kernels.shards.ranks import Ranks
from fedserve.kernels.shards.rendezvous import handler


def variables_of(rank, size, port, local_size=None):
    """What torchrun would set."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(local_size or size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "loopback",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


@contextmanager
def joined(size, folder, module="fedserve", device="cpu", variables=variables_of):
    config = folder / "fedserve.toml"
    config.write_text(f'[server]\ndevice = "{device}"\nthreads = 1\nlimits.stall_seconds = 170\n')
    meeting_point = handler()(RendezvousParameters("loopback", "", "", 1, 1))
    port = meeting_point.master_port
    with ExitStack() as stack:
        others = []
        for rank in range(1, size):
            command = [sys.executable, "-m", module, "serve", config, "--log-level=error"]
            others.append(subprocess.Popen(command, env=os.environ | variables(rank, size, port)))
            stack.callback(others[-1].wait)
            stack.callback(others[-1].kill)
        with patch.dict(os.environ, variables(0, size, port)):
            link, backend = join(None, device, 1, 170)
        link.on_lost = pytest.fail
        ranks = Ranks(link, backend.name)
        ranks.others, ranks.own = others, backend
        yield ranks
        ranks.feed.stop()
        assert [each.wait(60) for each in others] == [0] * len(others)


@pytest.fixture(
    scope="session", params=[pytest.param(2, marks=pytest.mark.heavy), 3], ids="{} ranks".format
)
def ranks(request, tmp_path_factory):
    with joined(request.param, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks
