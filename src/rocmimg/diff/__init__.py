"""Compares two locks or images."""
