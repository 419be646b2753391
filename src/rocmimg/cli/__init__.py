"""The command line: the only part of rocmimg that prints."""
