"""How the library tells its caller what is going on. It never prints."""


class Progress:
    """Ignores everything; subclass it to show something."""

    def step(self, text: str) -> None:
        """Something new has begun."""

    def output(self, line: str) -> None:
        """A line of the engine's own output."""

    def warn(self, text: str) -> None:
        """Something that the user should read."""
