"""The files that keep pip and uv off the protected packages."""
