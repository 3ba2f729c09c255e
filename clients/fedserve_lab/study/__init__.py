"""Grids of simulations: planning, running, scoring and reporting."""
