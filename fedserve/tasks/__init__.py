"""Tasks: a model, and optionally validation data and the clients' training recipe."""
