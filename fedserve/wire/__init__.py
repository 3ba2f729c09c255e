"""The wire format, shared by server and client. `make protos` writes the *_pb2 files."""

import os

# With it, gRPC restarts its threads in a forked child, such as a DataLoader's worker, and aborts.
# gRPC reads this when the process makes its first channel or server.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
