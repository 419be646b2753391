"""Fetching source code, and deciding which of its files go into an image."""
