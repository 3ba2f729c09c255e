"""Proofs that a run survives crashes, disk faults, churn and a hostile protocol peer."""
