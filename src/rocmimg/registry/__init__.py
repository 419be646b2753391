"""Reading OCI registries, and pulling from them."""
