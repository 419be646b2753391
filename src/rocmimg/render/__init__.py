"""From a plan to a Dockerfile and its context."""
