"""Calls that break the protocol. None of them carries an update that a server may accept."""

import random
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import grpc
import numpy as np
import xxhash
from google.protobuf.message import DecodeError

from fedserve.errors import ConfigError
from fedserve.names import check_name
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.options import MAX_METADATA_BYTES, MAX_REQUEST_BYTES, SERVICE
from tests.resilience.rig import PATIENCE_SECONDS

_METHODS = ["Describe", "Poll", "Download", "Upload", "Report", "Decline", "Leave"]
_TEXTS = ["", " ", "../../lock", "a\nERROR\x1b[2J", "\0", "%s%n{0}", "'; --", "ß" * 300, "x" * 9000]
_NUMBERS = [0, 1, 2**31, 2**32 + 1, 2**63 - 1]
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_POLL_SECONDS = 0.05


def upload_messages(header: pb.UploadHeader, chunks: Sequence[bytes]) -> list[bytes]:
    parts = [pb.UploadRequest(header=header), *(pb.UploadRequest(chunk=c) for c in chunks)]
    return [part.SerializeToString() for part in parts]


def _is_sound_poll(message: bytes) -> bool:
    try:
        caller = pb.PollRequest.FromString(message).caller
        check_name("client id", caller.client_id)
    except (DecodeError, ConfigError):
        return False
    return caller.run in ("", "default")


class Mischief:
    """One identity's misdeeds in one round. Each returns the server's answer, in a word or two."""

    def __init__(
        self,
        channel: grpc.Channel,
        port: int,
        header: pb.UploadHeader,
        accepted: tuple[pb.UploadHeader, bytes],
        chance: random.Random,
    ) -> None:
        """`header` would be right for this identity; `accepted` is another site's update."""
        self._channel, self._port, self._chance = channel, port, chance
        self._template, self._accepted = header, accepted
        self._caller, self._assignment = header.caller, header.assignment

    def draw(self) -> Callable[[], str]:
        # Those that end the assignment are rare, so that most calls get past the first checks.
        weights = {
            self.garbage: 14,
            self.mutated_request: 18,
            self.odd_caller: 8,
            self.wrong_request: 5,
            self.wrong_download: 5,
            self.wrong_round: 6,
            self.disordered_upload: 10,
            self.damaged_upload: 10,
            self.mutated_upload: 6,
            self.cancelled_call: 4,
            self.second_answer: 5,
            self.refused_update: 5,
            self.early_exit: 1,
            self.unknown_method: 1,
            self.oversized: 0.2,
            self.not_grpc: 0.3,
        }
        return self._chance.choices(list(weights), list(weights.values()))[0]

    def _call(self, method: str, *messages: bytes, **options: Any) -> str:
        path = f"/{SERVICE}/{method}"  # the model is so small that no reply has two messages
        may_be_held = method == "Poll" and _is_sound_poll(messages[0])
        options["timeout"] = _POLL_SECONDS if may_be_held else PATIENCE_SECONDS
        try:
            if len(messages) == 1:
                reply = self._channel.unary_unary(path)(messages[0], **options)
            else:
                reply = self._channel.stream_unary(path)(iter(messages), **options)
        except grpc.RpcError as error:
            if may_be_held and error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                return "poll held"
            return str(error.code().name)
        if method != "Upload":
            return "OK"
        receipt = pb.Receipt.FromString(reply)
        return "ACCEPTED" if receipt.accepted else f"refused as {receipt.code}"

    def _request(self, method: str, caller: pb.Caller) -> bytes:
        """Well formed, though a Decline names a round that is not the open one."""
        if method == "Upload":
            header, _ = self._update()
            header.caller.CopyFrom(caller)
            return upload_messages(header, [])[0]
        fields: dict[str, dict[str, Any]] = {
            "Download": {"hash": self._assignment.model_hash},
            "Decline": {"round": self._other_round(), "reason": self._chance.choice(_TEXTS)},
        }
        request = getattr(pb, f"{method}Request")(caller=caller, **fields.get(method, {}))
        return bytes(request.SerializeToString())

    def _other_round(self) -> int:
        now = self._assignment.round
        return self._chance.choice([0, now - 1, now + 1, now + 2**32, 2**64 - 1])

    def _update(self, poisoned: bool = False) -> tuple[pb.UploadHeader, bytes]:
        header = pb.UploadHeader()
        header.CopyFrom(self._template)
        floats = np.full((header.payload_bytes - 8) // 4, 1e6, np.float32)
        if poisoned:
            floats[self._chance.randrange(len(floats))] = self._chance.choice([np.nan, np.inf])
        payload = floats.tobytes() + struct.pack("<q", -1)
        header.checksum = xxhash.xxh3_64_intdigest(payload)
        return header, payload

    def _split(self, payload: bytes) -> list[bytes]:
        cuts = sorted(self._chance.choices(range(len(payload) + 1), k=self._chance.randint(0, 2)))
        return [payload[a:b] for a, b in zip([0, *cuts], [*cuts, len(payload)], strict=True)]

    def _upload(self, header: pb.UploadHeader, payload: bytes) -> str:
        return self._call("Upload", *upload_messages(header, self._split(payload)))

    def _mutate(self, message: bytes) -> bytes:
        data, chance = bytearray(message), self._chance
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data) + 1)
            flipped = bytes(byte ^ 1 << chance.randrange(8) for byte in data[at : at + 1])
            data[at : at + chance.choice([0, 1, 1, 1, 4, len(data)])] = chance.choice(
                [flipped, flipped, b"", b"\xff" * 10, chance.randbytes(3), data[:at]]
            )
        return bytes(data) if data != message else message + b"\xff"

    def garbage(self) -> str:
        data = self._chance.randbytes(self._chance.choice([0, 1, 2, 8, 64, 2000]))
        return self._call(self._chance.choice(_METHODS), data)

    def mutated_request(self) -> str:
        method = self._chance.choice(_METHODS)
        return self._call(method, self._mutate(self._request(method, self._caller)))

    def odd_caller(self) -> str:
        caller = pb.Caller(run=self._caller.run, client_id=self._caller.client_id)
        field = self._chance.choice(["run", "client_id"])
        setattr(caller, field, self._chance.choice(_TEXTS[1:]))
        method = self._chance.choice(_METHODS)
        return self._call(method, self._request(method, caller))

    def wrong_request(self) -> str:
        method, other = self._chance.sample(_METHODS[:-1], 2)
        return self._call(method, self._request(other, self._caller))

    def wrong_download(self) -> str:
        hash_ = self._chance.choice([*_TEXTS, self._assignment.model_hash[::-1]])
        request = pb.DownloadRequest(caller=self._caller, hash=hash_)
        return self._call("Download", request.SerializeToString())

    def wrong_round(self) -> str:
        header, payload = self._update()
        match self._chance.randrange(4):
            case 0:
                return self._call("Decline", self._request("Decline", self._caller))
            case 1:
                header.assignment.round = self._other_round()
            case 2:
                header.assignment.model_hash = self._chance.choice(_TEXTS)
            case _:
                header.caller.client_id = "never-selected"
        return self._upload(header, payload)

    def disordered_upload(self) -> str:
        header, payload = self._update()
        first, head, tail = upload_messages(header, [payload[:9], payload[9:]])
        orders = [
            [],
            [head, tail],
            [head, first, tail],
            [first, first, head, tail],
            [first, head, first, tail],
            [first, tail, head],
            [first, head, tail, first],
            [first, head, tail, b"\xff"],
            [first, head, b"", tail],
        ]
        return self._call("Upload", *self._chance.choice(orders))

    def damaged_upload(self) -> str:
        header, payload = self._update()
        at = self._chance.randrange(len(payload))
        flipped = payload[:at] + bytes([payload[at] ^ 0x10]) + payload[at + 1 :]
        return self._upload(header, self._chance.choice([payload[:at], flipped]))

    def mutated_upload(self) -> str:
        header, payload = self._update(poisoned=True)  # a mutation may leave the header valid
        messages = upload_messages(header, self._split(payload))
        at = self._chance.randrange(len(messages))
        messages[at] = self._mutate(messages[at])
        return self._call("Upload", *messages)

    def cancelled_call(self) -> str:
        method = self._chance.choice(["Download", "Upload", "Describe"])
        messages = [self._request(method, self._caller)]
        if method == "Describe":
            messages = [b"\xff"]  # so that the hang-up races with a refusal
        elif method == "Upload":
            messages = upload_messages(self._update()[0], [b"half"])
        sent, cancelled = threading.Event(), threading.Event()

        def stalling() -> Iterator[bytes]:
            try:
                yield from messages
            finally:
                sent.set()
            cancelled.wait()

        call = self._channel.stream_stream(f"/{SERVICE}/{method}")(stalling())
        call.add_done_callback(lambda _: sent.set())
        sent.wait(PATIENCE_SECONDS)
        call.cancel()
        cancelled.set()
        return "cancelled"

    def second_answer(self) -> str:
        """From a site whose update is in: that update again, another one, or a Decline."""
        original, payload = self._accepted
        match self._chance.randrange(3):
            case 0:
                return self._upload(original, payload).replace("ACCEPTED", "repeat acknowledged")
            case 1:
                header, payload = self._update()
                header.caller.CopyFrom(original.caller)
                return self._upload(header, payload)
            case _:
                request = pb.DeclineRequest(caller=original.caller, round=self._assignment.round)
                return self._call("Decline", request.SerializeToString())

    def refused_update(self) -> str:
        fault = self._chance.choice(["values", "examples", "layout", "size", "excess"])
        header, payload = self._update(poisoned=fault == "values")
        if fault == "examples":
            header.num_examples = self._chance.choice([0, -1, 10**12, -(2**63), 2**63 - 1])
        elif fault == "layout":
            header.layout_hash = self._chance.choice(_TEXTS)
        elif fault == "size":
            header.payload_bytes = self._chance.choice(_NUMBERS)
        elif fault == "excess":
            payload += b"\0" * self._chance.choice([1, 4, 10_000])
        return self._upload(header, payload)

    def early_exit(self) -> str:
        """Leaves, though more calls are to come."""
        request = pb.LeaveRequest(caller=self._caller, reason=self._chance.choice(_TEXTS))
        return self._call("Leave", request.SerializeToString())

    def unknown_method(self) -> str:
        return self._call(self._chance.choice(["", "upload", "Poll/x", "x" * 500]), b"")

    def oversized(self) -> str:
        method = self._chance.choice(_METHODS)
        if self._chance.random() < 0.5:
            return self._call(method, bytes(MAX_REQUEST_BYTES + 1))
        return self._call(method, b"", metadata=[("padding", "x" * 2 * MAX_METADATA_BYTES)])

    def not_grpc(self) -> str:
        start = self._chance.choice([b"", b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03", _HTTP2_PREFACE])
        link = socket.create_connection(("127.0.0.1", self._port), PATIENCE_SECONDS)
        with link, suppress(ConnectionError):
            link.sendall(start + self._chance.randbytes(200))
        return "not gRPC"
