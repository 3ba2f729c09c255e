"""Differential privacy for whole sites: its arithmetic, its noise, and what each site has spent."""
