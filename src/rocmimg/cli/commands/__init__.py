"""One file for each command. Each imports the library only when it runs, so that --help starts at once."""
