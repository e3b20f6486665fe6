"""The target model: its hidden states, and its own answers."""
