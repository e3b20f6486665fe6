"""The mesh of ranks, its collectives, and sequence-parallel attention."""
