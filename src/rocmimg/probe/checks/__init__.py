"""The checks. Importing this package must stay cheap: the host reads the catalogue from it."""
