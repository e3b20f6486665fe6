"""Eagle3."""
