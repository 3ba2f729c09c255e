"""Attacks and data faults. Subclass `Attack` for one of your own."""

from fedserve_lab.attacks.base import Attack, RoundView

__all__ = ["Attack", "RoundView"]
