"""Whole jobs: training from a recipe to an export, its start-up checks, and capture."""
