"""This machine: processes, files, the cache, downloads and settings."""
