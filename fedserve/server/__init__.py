"""The gRPC server, and the runs that it hosts."""
