"""One target on one arch, from its recipe to a tagged image."""
