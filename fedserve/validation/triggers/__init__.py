"""Triggers on a classifier's inputs: finds them, measures their pull, and unlearns them."""
