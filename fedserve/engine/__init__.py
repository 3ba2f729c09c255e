"""Updates in, the next model and its record out. No I/O: the server and Flower share all of it.

    weigh -> apply the rule -> add noise -> optimise -> quantise -> verify

Each stage is one file. It is given the state that it needs and returns the new one, so a round that
is abandoned, or tried again without an update, leaves nothing behind. The stages work in the back
end's memory: `residence` puts the state there, and brings back what is committed.
"""
