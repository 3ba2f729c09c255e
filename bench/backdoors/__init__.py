"""Backdoors of ordinary length against `guard`, with and without its search for them."""
