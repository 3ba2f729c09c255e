"""A server: its gRPC services and its monitoring, around the runs that it hosts."""
