"""Backdoors of ordinary length: finds them, removes them, and names who planted them."""
