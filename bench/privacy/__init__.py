"""Differential privacy: what it costs in accuracy, and whether an audit bears its ε out."""
