"""Lossless speculative decoding, to measure what a draft is worth."""
