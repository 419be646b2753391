"""Starts servers for the length of a test, and waits for them."""

import contextlib
import socket
import subprocess
import time


def free_ports(count):
    """Ports of loopback, all different, that nothing listens on now."""
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


def wait_until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)


@contextlib.contextmanager
def running(command, log):
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()
        print(f"{log.name}:\n{log.read_text()[-2000:]}")  # pytest shows it after a failure
