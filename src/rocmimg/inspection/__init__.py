"""Learning about an image through an engine."""
