"""The drafts, their layers, attention and losses."""
