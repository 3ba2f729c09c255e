"""Whole rounds between real processes: fedserve beside bare gRPC and Flower. Linux only."""
