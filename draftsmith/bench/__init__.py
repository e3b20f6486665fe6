"""Whether a draft makes a serving engine faster, on the user's own prompts."""
