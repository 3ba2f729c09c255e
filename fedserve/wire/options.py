"""gRPC settings. Both sides' stand together because they must agree."""

from fedserve.wire.chunks import MAX_CHUNK_BYTES

SERVICE = "fedserve.v1.Federation"
RETRY_AFTER_KEY = "retry-after-ms"
ANSWERED_KEY = "fedserve-answered"  # tells the server's own refusals from its absence
MAX_POLL_SECONDS = 10
MAX_METADATA_BYTES = 8 << 10
MAX_REQUEST_BYTES = MAX_CHUNK_BYTES + 1024
STREAM_WINDOW_BYTES = 32 << 20
"""What an upload can have under way: enough for 1 Gbit/s with a round trip of 200 ms."""
LEAST_AHEAD_BYTES = 4 << 20
"""How far a `Send` may always run ahead of what the server has acknowledged."""

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    # On a slow link a ping waits behind megabytes. TCP itself finds a peer that has vanished.
    ("grpc.http2.ping_timeout_ms", 600_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_LARGE_FRAMES = ("grpc.http2.max_frame_size", MAX_CHUNK_BYTES)

SERVER_OPTIONS = [
    *_KEEPALIVE,
    _LARGE_FRAMES,
    # Fixed, as gRPC's own estimate grows at a hostile client's will. A client uses that estimate.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", STREAM_WINDOW_BYTES),
    ("grpc.so_reuseport", 0),  # else a second server silently shares the port
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.absolute_max_metadata_size", MAX_METADATA_BYTES),
    # Else every connection that has uploaded once keeps a large read buffer while it waits.
    ("grpc.experimental.tcp_max_read_buffer_size", 64 << 10),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # By default gRPC cancels calls at random once 1,000 wait for the event loop.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 50_000),
]

# Not SingleThreadedUnaryStream: it is 3% faster, but a failed download can then leak its socket.
CLIENT_OPTIONS = [
    *_KEEPALIVE,
    _LARGE_FRAMES,
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),  # its replay buffer would hold a copy of the upload
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
]
