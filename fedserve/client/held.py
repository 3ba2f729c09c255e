"""The model as a site last fetched it. Updates are measured from it, and steps added to it."""

import logging
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve import blocks
from fedserve.client.progress import Progress
from fedserve.client.session import Session
from fedserve.errors import NotOnOffer
from fedserve.tensors.difference import WINDOW
from fedserve.tensors.layout import unpack
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import as_bytes, download_hash

log = logging.getLogger("fedserve")


class HeldModel:
    """One buffer serves every round. Unless the run quantises, an upload may overwrite it."""

    def __init__(self, session: Session) -> None:
        self._session, self._bits = session, session.description.code_bits
        self._specs = session.layout.wide if self._bits else session.layout.exchanged
        self.payload = np.empty(sum(spec.nbytes for spec in self._specs), np.uint8)
        self.tensors = unpack(self._specs, self.payload)
        self._hash: str | None = None

    def fetch(self, model_hash: str) -> None:
        since, self._hash = self._hash, None
        if not (since and self._bits and self._catch_up(since, model_hash)):
            request = pb.DownloadRequest(hash=model_hash, wide=bool(self._bits))
            self._session.fill(self.payload, request, lambda: self._own_hash() == model_hash)
        self._hash = model_hash

    def _own_hash(self) -> str:
        layout = self._session.layout
        if self._specs == layout.exchanged:
            return download_hash([self.payload.data])
        return download_hash(
            as_bytes(self.tensors[spec.name].astype(spec.dtype, copy=False))
            for spec in layout.exchanged
        )

    def _catch_up(self, since: str, model_hash: str) -> bool:
        """False if the whole model is needed after all."""
        count = self._session.layout.parameter_count
        places, parameters = zip(*self._parameters(), strict=True) if count else ((), ())
        exact = self.payload[sum(each.nbytes for each in parameters) :].data
        block, step = blocks.block_bytes(self._bits), blocks.encoded_bytes(count, self._bits)
        units, progress = blocks.WholeUnits(block), Progress("downloading", len(exact) + step)

        def add(first: int, values: NDArray[np.float32]) -> None:
            for index in range(bisect_right(places, first) - 1, len(places)):
                if (skipped := places[index] - first) >= len(values):
                    break
                target = parameters[index][max(0, -skipped) :][: len(values) - max(0, skipped)]
                target += values[max(0, skipped) :][: len(target)]

        def take(offset: int, chunk: memoryview) -> None:
            head = chunk[: max(0, len(exact) - offset)]
            exact[offset : offset + len(head)] = head
            for before, run in units.of(chunk[len(head) :]) if step else ():
                while run:
                    place = before * block % step
                    piece = run[: min(step - place, blocks.encoded_bytes(WINDOW, self._bits))]
                    add(place // block * blocks.BLOCK, blocks.decode(piece, self._bits))
                    before, run = before + len(piece) // block, run[len(piece) :]
            if offset + len(chunk) > progress.total:  # it has missed a round
                progress.total += step

        with suppress(NotOnOffer), np.errstate(all="ignore"):
            self._session.receive(pb.DownloadRequest(hash=model_hash, since=since), progress, take)
            if self._own_hash() == model_hash:
                return True
            log.info("the steps did not lead to the server's model; fetching all of it")
        return False

    def _parameters(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Flat runs of one dtype, each after its place among the parameters."""
        place = start = 0
        specs = (spec for spec in self._specs if spec.role == "parameter")
        for dtype, run in groupby(specs, lambda spec: spec.real_dtype):
            nbytes = sum(spec.nbytes for spec in run)
            yield place, (values := self.payload[start : start + nbytes].view(dtype))
            place, start = place + len(values), start + nbytes
