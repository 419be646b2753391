"""Publishing images, and finding published ones."""
