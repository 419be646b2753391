"""Reading a project's manifests, and pruning them."""
