"""Memory, disk, transport and time of a run, before it starts."""
