"""`fedserve` with an emulated card, and with a second Gloo group in NCCL's place."""

from contextlib import ExitStack
from unittest.mock import patch

import torch.distributed as dist

from fedserve.cli import main
from fedserve.kernels.cuda.backend import CudaBackend
from tests.cuda.shim.cupy import EmulatedCupy


def on_an_emulated_card():
    card = CudaBackend(EmulatedCupy(), 0)
    card.name = "cpu"  # where PyTorch finds the emulated card's memory
    stack = ExitStack()
    stack.enter_context(patch("fedserve.kernels.shards.joining._own_backend", lambda *_: card))
    stack.enter_context(patch.object(dist, "is_nccl_available", lambda: True))
    stack.enter_context(patch.object(dist, "ProcessGroupNCCL", dist.ProcessGroupGloo, create=True))
    return stack


if __name__ == "__main__":
    with on_an_emulated_card():
        main()
