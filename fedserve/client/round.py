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
from fedserve.client.session import Upload
from fedserve.client.site_model import SiteModel
from fedserve.errors import FedserveError, UpdateRefused
from fedserve.names import stated_reason
from fedserve.tensors.arrays import as_numpy
from fedserve.tensors.difference import float_difference, integer_values
from fedserve.tensors.layout import unpack
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import as_bytes

log = logging.getLogger("fedserve")

_INT64_MAX = 2**63 - 1
_GLANCE_BYTES = 4096  # enough to tell nearly any real update from zero


class Round:
    def __init__(
        self,
        site: SiteModel,
        assignment: pb.Assignment,
        payload: NDArray[np.uint8],
        correction: NDArray[np.float32] | None = None,
    ) -> None:
        session = site.session
        self.number: int = assignment.round
        self.config = session.config()
        self.assignment = assignment
        self._correction = None if correction is None else Correction(site, correction)
        self._session, self._site, self._payload = session, site, payload
        self._start = unpack(session.layout.exchanged, payload)
        self._integers = integer_values(self._start, session.layout)
        self.answer: Callable[[], object] | None = None
        """Sends this client's answer. It is kept, as a restarted server will ask again."""
        self.accepted: Upload | None = None

    def correct(self, learning_rate: float) -> None:
        """For SCAFFOLD, after each step that no torch.optim optimiser takes."""
        if self._correction:
            self._correction.apply(float(learning_rate))

    def end_training(self) -> None:
        """Later optimiser steps are not this round's."""
        if self._correction:
            self._correction.stop()
            self._correction = None

    def update(self) -> NDArray[np.float32]:
        """The model as it is now minus the model as it was loaded, as one flat vector."""
        if self.answer:
            raise FedserveError(f"round {self.number} has been answered already")
        return self._difference(None)

    def _difference(self, out: NDArray[np.float32] | None) -> NDArray[np.float32]:
        tensors, layout = self._site.tensors(), self._session.layout
        update = float_difference(tensors, self._start, layout, out)
        self._integers = integer_values(tensors, layout)
        return update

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
            header, parts = self._encode(num_examples, update, self._last_difference)
            header.metrics.update(self._session.reporter.submitted(metrics))
            if update is None and _is_zero(parts[0]):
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
        return self._encode(num_examples, update, self.update)

    def _last_difference(self) -> NDArray[np.float32]:
        """Overwrites the download where it can, which saves a model's worth of fresh memory."""
        layout = self._session.layout
        if any(spec.dtype != "float32" for spec, _ in layout.floats):
            return self._difference(None)
        # Should this be interrupted, no second try may start from a half-overwritten download.
        self.answer = partial(self._session.decline, self.number, "its submit was interrupted")
        return self._difference(self._payload[: 4 * layout.float_count].view(np.float32))

    def _encode(
        self, num_examples: int, update: ArrayLike | None, difference: Callable[[], NDArray[Any]]
    ) -> tuple[pb.UploadHeader, list[memoryview]]:
        session, description = self._session, self._session.description
        try:
            count = max(-_INT64_MAX, min(operator.index(num_examples), _INT64_MAX))
        except TypeError:
            reason = f"num_examples must be a whole number, not {num_examples!r}"
            raise UpdateRefused(reason, "examples") from None
        with np.errstate(over="ignore"):
            floats = difference() if update is None else _copy_of(update)
            floats = floats.astype(description.update_dtype, copy=False)
        if floats.shape != (expected := (session.layout.float_count,)):
            raise UpdateRefused(f"the update has shape {floats.shape} instead of {expected}")
        parts = [as_bytes(floats), as_bytes(self._integers)]
        header = pb.UploadHeader(
            caller=session.caller,
            assignment=self.assignment,
            layout_hash=description.layout_hash,
            num_examples=count,
            payload_bytes=sum(map(len, parts)),
            checksum=checksum(parts),
            step_sum=self._correction.step_sum if self._correction else 0,
        )
        return header, parts

    def _answer_with(self, answer: Callable[[], Any]) -> Any:
        self.answer, self._start, self._payload = answer, {}, np.empty(0, np.uint8)
        self.end_training()
        return answer()

    def _refused(self, reason: str) -> str:
        client = self._session.caller.client_id
        return f"round {self.number}: the update from {client} was refused: {reason}"


def _is_zero(payload: memoryview) -> bool:
    data = np.frombuffer(payload, np.uint8)
    return not (data[-_GLANCE_BYTES:].any() or data[:_GLANCE_BYTES].any() or data.any())


def _copy_of(update: ArrayLike) -> NDArray[np.float32]:
    """The caller's array may change before a restart asks for it again."""
    try:
        return np.array(as_numpy(update), np.float32)
    except (TypeError, ValueError) as error:  # whose text may quote the site's data
        raise UpdateRefused("the update is not a vector of numbers") from error
