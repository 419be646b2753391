"""Recipes, and the sources that they name."""
