"""A run's life: start, resume, commit, pause; and the runs of one server. No gRPC."""
