import json
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc
from hypothesis import given
from hypothesis import strategies as st

from fedserve.server.monitor.status import schema_json
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import bare_chunk, frame

PROTOS = Path(__file__).parents[2] / "protos/fedserve/v1"


@given(st.lists(st.binary(max_size=400), max_size=6), st.integers(1, 300))
def test_frames_are_protobuf_and_rejoin_to_the_payload(parts, chunk_bytes):
    messages = list(frame(map(memoryview, parts), chunk_bytes))
    chunks = [pb.UploadRequest.FromString(message).chunk for message in messages]
    assert b"".join(chunks) == b"".join(parts)
    assert all(0 < len(chunk) <= chunk_bytes for chunk in chunks)
    assert [bytes(bare_chunk(message)) for message in messages] == chunks


@pytest.mark.parametrize("size", [1, 127, 128, 16383, 16384, 2**21 - 1, 2**21])
def test_chunks_from_the_protobuf_library_are_found(size):
    assert len(bare_chunk(pb.UploadRequest(chunk=bytes(size)).SerializeToString())) == size


def test_other_messages_are_left_to_the_parser():
    chunk = pb.UploadRequest(chunk=b"abc").SerializeToString()
    header = pb.UploadRequest(header=pb.UploadHeader(num_examples=1)).SerializeToString()
    assert [bare_chunk(m) for m in (b"", header, chunk[:-1], chunk + header)] == [None] * 4


def without_json_names(file):
    for message in (each for outer in file.message_type for each in (outer, *outer.nested_type)):
        for field in message.field:
            field.ClearField("json_name")
    return file


@pytest.mark.parametrize("proto", sorted(PROTOS.glob("*.proto")), ids=lambda path: path.name)
def test_the_stubs_match_the_protos(proto, tmp_path):
    out = tmp_path / "descriptors"
    assert protoc.main(["", f"-Ifedserve/wire={PROTOS}", f"-o{out}", str(proto)]) == 0
    (compiled,) = FileDescriptorSet.FromString(out.read_bytes()).file
    stub = __import__(f"fedserve.wire.{proto.stem}_pb2", fromlist=["DESCRIPTOR"])
    shipped = FileDescriptorProto.FromString(stub.DESCRIPTOR.serialized_pb)
    assert without_json_names(shipped) == without_json_names(compiled), "run `make protos`"


def test_the_published_status_schema_is_current():
    published = json.loads((PROTOS / "status.schema.json").read_text())
    assert published == json.loads(schema_json()), "run `make protos`"
