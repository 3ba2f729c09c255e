"""Ranks that hold their columns on emulated cards."""

import pytest

from fedserve.kernels.shards.backend import ShardedBackend
from tests.shards.conftest import joined
from tests.shards.emulated_rank import on_an_emulated_card
from tests.shards.on_cards import ShardsOnCards

pytestmark = [pytest.mark.heavy, pytest.mark.xdist_group("shards on cards")]


@pytest.fixture(scope="module", params=["tests.shards.emulated_rank", "fedserve"])
def backend(request, tmp_path_factory):
    """The other rank has a card too, or only its CPU."""
    folder = tmp_path_factory.mktemp("ranks")
    with on_an_emulated_card(), joined(2, folder, request.param) as ranks:
        assert ranks.link.joins_cards == (request.param != "fedserve")
        yield ShardedBackend(ranks, ranks.own)


class TestEmulatedCards(ShardsOnCards):
    pass
