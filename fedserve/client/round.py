"""One round, as a client sees it."""

import logging
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedserve.client.connection import checksum
from fedserve.client.correction import Correction
from fedserve.client.packing import pack, rounding_seed
from fedserve.client.session import Upload
from fedserve.client.site_model import SiteModel
from fedserve.errors import FedserveError, UpdateRefused
from fedserve.names import stated_reason
from fedserve.tensors.arrays import as_numpy
from fedserve.tensors.difference import (
    difference_windows,
    float_difference,
    integer_values,
    windows_of,
)
from fedserve.tensors.frameworks.base import Tensors
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import as_bytes

log = logging.getLogger("fedserve")

_INT64_MAX = 2**63 - 1


class Round:
    def __init__(
        self,
        site: SiteModel,
        assignment: pb.Assignment,
        correction: NDArray[np.float32] | None = None,
    ) -> None:
        session = site.session
        self.number: int = assignment.round
        self.config = session.config()
        self.assignment = assignment
        self._correction = None if correction is None else Correction(site, correction)
        self._session, self._site, self._start = session, site, site.held.tensors
        is_float32 = all(spec.dtype == "float32" for spec, _ in session.layout.floats)
        self._room = site.held.payload if is_float32 and not session.description.code_bits else None
        """The download, if the update may overwrite it and save a model's worth of memory."""
        self._integers = integer_values(self._start, session.layout)
        self.answer: Callable[[], object] | None = None
        """Sends this client's answer. It is kept, as a restarted server will ask again."""
        self.accepted: Upload | None = None

    def correct(self, learning_rate: float) -> None:
        """For SCAFFOLD, after each step that no torch.optim optimiser takes."""
        if self._correction:
            self._correction.apply(float(learning_rate))

    def end(self) -> None:
        """The next round takes over the memory, though the caller may still hold this one."""
        self._end_training()
        self._room = self.accepted = None
        self.answer = self.answer and (lambda: None)

    def _end_training(self) -> None:
        """Later optimiser steps are not this round's."""
        if self._correction:
            self._correction.stop()
            self._correction = None

    def update(self) -> NDArray[np.float32]:
        """The model as it is now minus the model as it was loaded, as one flat vector."""
        return float_difference(self._trained(), self._start, self._session.layout)

    def _trained(self) -> Tensors:
        if self.answer:
            raise FedserveError(f"round {self.number} has been answered already")
        tensors, layout = self._site.tensors(), self._session.layout
        self._integers = integer_values(tensors, layout)
        return tensors

    def submit(
        self,
        num_examples: int,
        update: ArrayLike | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
    ) -> bool:
        """Sends the model's change, or `update` in its place. False if it came too late.

        Raises `UpdateRefused` if the server will not have it; the next round is unaffected.
        """
        if self.answer:
            raise UpdateRefused(f"round {self.number} has been answered already", "duplicate")
        try:
            header, parts, is_zero = self._encode(num_examples, update, self._room)
            header.metrics.update(self._session.reporter.submitted(metrics))
            if update is None and is_zero:
                self._site.note_unchanged()
        except UpdateRefused as refusal:
            reason = stated_reason(refusal.reason)
            self._answer_with(partial(self._session.decline, self.number, reason, True))
            raise UpdateRefused(self._refused(refusal.reason), refusal.code) from None
        receipt = self._answer_with(partial(self._session.upload, header, parts))
        if receipt.code == "late":
            log.warning("the update for round %d came too late: %s", self.number, receipt.reason)
        elif not receipt.accepted:
            raise UpdateRefused(self._refused(receipt.reason), receipt.code)
        self.accepted = (header, parts) if receipt.accepted else None
        return bool(receipt.accepted)

    def decline(self, reason: str | BaseException | None = None) -> None:
        """Sits this round out, so that the server need not wait. Does nothing after an answer."""
        if not self.answer:
            text = "the client declined" if reason is None else stated_reason(reason)
            self._answer_with(partial(self._session.decline, self.number, text))

    def encode(
        self, num_examples: int, update: ArrayLike | None = None
    ) -> tuple[pb.UploadHeader, list[memoryview]]:
        """The header and payload that `submit` would send."""
        return self._encode(num_examples, update, None)[:2]

    def _encode(
        self, num_examples: int, update: ArrayLike | None, room: NDArray[np.uint8] | None
    ) -> tuple[pb.UploadHeader, list[memoryview], bool]:
        session, description = self._session, self._session.description
        try:
            count = max(-_INT64_MAX, min(operator.index(num_examples), _INT64_MAX))
        except TypeError:
            reason = f"num_examples must be a whole number, not {num_examples!r}"
            raise UpdateRefused(reason, "examples") from None
        if update is None:
            windows = difference_windows(self._trained(), self._start, session.layout)
        else:
            windows = windows_of(_flat(update, session.layout.float_count))
        if room is not None:  # should this be interrupted, the download is half overwritten
            self.answer = partial(session.decline, self.number, "its submit was interrupted")
        seed = rounding_seed(session.caller.client_id, self.number)
        floats, is_zero = pack(windows, session.layout, description, seed, room)
        parts = [floats.data, as_bytes(self._integers)]
        header = pb.UploadHeader(
            caller=session.caller,
            assignment=self.assignment,
            layout_hash=description.layout_hash,
            num_examples=count,
            payload_bytes=sum(map(len, parts)),
            checksum=checksum(parts),
            step_sum=self._correction.step_sum if self._correction else 0,
            quantised=bool(description.code_bits),
        )
        return header, parts, is_zero

    def _answer_with(self, answer: Callable[[], Any]) -> Any:
        self.answer = answer
        self._end_training()
        return answer()

    def _refused(self, reason: str) -> str:
        client = self._session.caller.client_id
        return f"round {self.number}: the update from {client} was refused: {reason}"


def _flat(update: ArrayLike, count: int) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            vector = np.asarray(as_numpy(update), np.float32)
    except (TypeError, ValueError) as error:  # whose text may quote the site's data
        raise UpdateRefused("the update is not a vector of numbers") from error
    if vector.shape != (count,):
        raise UpdateRefused(f"the update has shape {vector.shape} instead of {(count,)}")
    return np.ascontiguousarray(vector)
