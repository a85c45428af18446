"""Internal: groups of ranks, their collectives, and the transports that carry them."""
