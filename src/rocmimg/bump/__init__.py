"""Moves a recipe to the newest of what it tracks."""
