"""Two real ranks, joined by NCCL, that share one card."""

import pytest

from tests.cuda.device import backend_or_skip

backend_or_skip()

from fedserve.kernels.shards.backend import ShardedBackend  # noqa: E402  (loads PyTorch and gRPC)
from tests.shards.conftest import joined, variables_of  # noqa: E402
from tests.shards.on_cards import ShardsOnCards  # noqa: E402


def on_the_first_card(rank, size, port):
    """NCCL refuses two ranks of one host on a card, so each poses as a host on loopback."""
    own = {"LOCAL_RANK": "0", "NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"}
    return variables_of(rank, size, port) | own


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with joined(2, folder, device="cuda", variables=on_the_first_card) as ranks:
        assert ranks.link.joins_cards
        yield ShardedBackend(ranks, ranks.own)


class TestDeviceShards(ShardsOnCards):
    pass
