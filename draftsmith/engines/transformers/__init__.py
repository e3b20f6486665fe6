"""A capture server built on transformers, for any number of ranks."""
