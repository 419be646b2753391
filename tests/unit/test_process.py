"""Following another program's output."""

import _thread
import signal
import subprocess
import sys
import threading

import pytest

from rocmimg.system import process


def test_stream_hands_over_each_line_as_it_was_written():
    lines = []
    assert process.stream(["sh", "-c", r"printf '  a\n\nb\rc\r\nd'; exit 3"], lines.append) == 3
    assert lines == ["  a", "", "b\rc", "d"]


def test_signal_that_interrupts_no_read_still_stops_a_silent_program(tmp_path):
    """`interrupt_main` is like a signal that comes just before the read begins."""
    code = "import sys, time; print('up', flush=True); time.sleep(20); open(sys.argv[1], 'w')"
    timer = threading.Timer(0.1, _thread.interrupt_main, [signal.SIGUSR1])
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            command = [sys.executable, "-c", code, tmp_path / "finished"]
            process.stream(command, lambda _: timer.start(), stop=subprocess.Popen.kill)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert not (tmp_path / "finished").exists()
