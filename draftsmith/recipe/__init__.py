"""The recipe's schema, and its YAML form."""
