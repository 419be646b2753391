"""Modules that are copied into an image's site-packages, and that every Python there starts."""
