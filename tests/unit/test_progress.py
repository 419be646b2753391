"""Long work is never silent."""

import re
import sys
import threading

from rocmimg.cli import progress as shown


class Listening:
    """Standard error, which tells when some words have been written to it."""

    def __init__(self, words, is_terminal):
        self.text = ""
        self.words = words
        self.heard = threading.Event()
        self.isatty = lambda: is_terminal
        self.encoding = "utf-8"

    def write(self, text):
        self.text += text
        if re.search(self.words, self.text):
            self.heard.set()

    def flush(self):
        pass


def wait_in_a_push(monkeypatch, words, is_terminal):
    monkeypatch.setattr(shown, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", stream := Listening(words, is_terminal))
    with shown.TerminalProgress() as progress:
        one = shown.Prefixed(progress, "a/gfx942: ")
        one.step("Pushing")
        one.output("https://user:password@host/layer")
        assert stream.heard.wait(30), stream.text
    assert "password" not in stream.text


def test_log_names_the_step_and_the_engines_last_line(monkeypatch):
    assert shown.LONGEST_SILENCE < 30
    monkeypatch.setattr(shown, "LONGEST_SILENCE", 0.02)
    wait_in_a_push(monkeypatch, r"\n\[ *[\d.]+s\] \.\.\. a/gfx942: Pushing: .*@host/layer\n", False)


def test_terminal_has_a_running_clock(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    twice = r"(?s)(\[ *[\d.]+s\]) a/gfx942: Pushing: .*(?!\1)\[ *[\d.]+s\] a/gfx942: Pushing: "
    wait_in_a_push(monkeypatch, twice, True)
