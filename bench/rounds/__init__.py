"""Whole rounds between real processes: fedserve beside bare gRPC and its peers. Linux only."""
