"""The layout of hidden states, and the Mooncake client that moves them. Engines load this too."""

SETTINGS_VARIABLE = "DRAFTSMITH_CAPTURE"  # set only for an engine that captures
