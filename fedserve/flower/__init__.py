"""For Flower users: fedserve's rules in a Flower app, and a NumPyClient in a fedserve run."""

from fedserve.flower.adapter import run_numpy_client

__all__ = ["run_numpy_client"]
