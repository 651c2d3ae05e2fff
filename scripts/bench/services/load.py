"""What the Python programs that make a load share: their arguments SEED and LENGTH, and how they end."""

import socket
import sys
import time
from collections.abc import Callable
from random import Random
from typing import TypeVar

Connection = TypeVar("Connection")


def random_for(job: int) -> Random:
    return Random(f"{sys.argv[1]} {job}")


def scaled(count: int) -> int:
    return max(1, round(count * float(sys.argv[2])))


def once_listening(connect: Callable[[], Connection], refusal: type[Exception] = OSError) -> Connection:
    for _ in range(1200):
        try:
            return connect()
        except refusal:
            time.sleep(0.05)
    return connect()


def unix_socket(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    return connection


def go_idle(result: int) -> None:
    print(f"{result}\nidle", flush=True)
    sys.stdin.read()
