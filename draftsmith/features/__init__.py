"""The target's hidden states: from this process, over Mooncake, or from a cache."""
