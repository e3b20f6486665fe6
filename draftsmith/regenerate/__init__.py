"""The target's own answers to the training prompts."""
