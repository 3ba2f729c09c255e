"""Simulated clients, attacks and studies for fedserve."""
