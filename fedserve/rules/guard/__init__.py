"""`guard`: a rule that needs no attacker count and survives a hostile majority."""
