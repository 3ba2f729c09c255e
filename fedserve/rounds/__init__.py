"""The round state machine: events and a time go in, decisions come out. No I/O."""
