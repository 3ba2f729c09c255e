"""Many clients, huge models and small memory, each at one size and at ten times it. Linux only."""
