"""`torchrun --rdzv-backend loopback`: torchrun's own back ends listen on every interface."""

import socket
from collections.abc import Callable

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous.api import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from fedserve.errors import ConfigError
from fedserve.kernels.shards import ON_LOOPBACK

_HOST = "127.0.0.1"


class _OnLoopback(StaticTCPRendezvous):
    def __init__(self, parameters: RendezvousParameters) -> None:
        if parameters.max_nodes > 1:
            raise ConfigError("--rdzv-backend loopback is for one machine")
        listener = socket.create_server((_HOST, 0))
        port = listener.getsockname()[1]
        super().__init__(_HOST, port, 0, 1, ON_LOOPBACK, 0)
        self._own_store = TCPStore(_HOST, port, is_master=True, master_listen_fd=listener.detach())

    def get_backend(self) -> str:
        return ON_LOOPBACK

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(self._own_store, 0, 1, RendezvousStoreInfo(_HOST, self.master_port))


def handler() -> Callable[[RendezvousParameters], RendezvousHandler]:
    return _OnLoopback
