"""From a Plan to a checked image."""
