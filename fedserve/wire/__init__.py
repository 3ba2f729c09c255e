"""The wire format, shared by server and client. `make protos` writes the *_pb2 files."""
