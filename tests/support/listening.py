"""Keeps what the library reports."""

from rocmimg.progress import Progress


class Listener(Progress):
    def __init__(self):
        self.steps = []
        self.lines = []
        self.warnings = []

    def step(self, text):
        self.steps.append(text)

    def output(self, line):
        self.lines.append(line)

    def warn(self, text):
        self.warnings.append(text)
