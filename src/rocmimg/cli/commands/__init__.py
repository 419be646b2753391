"""One file for each command.

Each imports the library only when it runs, so that --help starts at once. A command's docstring is
its help text, and what it returns is the exit code.
"""
