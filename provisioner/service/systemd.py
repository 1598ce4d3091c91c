"""The notify protocol of systemd."""

import contextlib
import os
import socket


def notify(*messages: str) -> None:
    """Does nothing unless systemd is listening."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            path = "\0" + address[1:] if address.startswith("@") else address
            channel.sendto("\n".join(messages).encode(), path)


def watchdog_interval() -> float | None:
    """How often to report being alive: a third of the time that systemd allows."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 3e6 if ours and microseconds.isdecimal() and int(microseconds) else None
