"""The gRPC services: authentication, transfers and flow control."""
