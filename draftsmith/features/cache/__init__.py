"""Hidden states kept for later: in files, in a node's memory, or by another trainer."""
