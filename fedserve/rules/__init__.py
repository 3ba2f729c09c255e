"""Aggregation rules: arithmetic over the primitives of an update matrix, with no I/O."""
