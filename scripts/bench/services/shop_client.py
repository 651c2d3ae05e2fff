"""Sixteen visitors of shop.py. Most ask for a short page, and one request in a hundred is for megabytes."""

import zlib
from concurrent.futures import ThreadPoolExecutor

from load import go_idle, once_listening, random_for, scaled, unix_socket


def visit(number: int) -> int:
    random = random_for(number)
    count = 6000 if number % 100 == 0 else random.randrange(10, 200)
    target = f"/{random.choice(['page', 'export'])}?first={random.randrange(14_000)}&count={count}"
    with once_listening(lambda: unix_socket("shop.sock")) as connection, connection.makefile("rb") as reply:
        connection.sendall(f"GET {target} HTTP/1.0\r\n\r\n".encode())
        head, _, body = reply.read().partition(b"\r\n\r\n")
    if b" 200 " not in head:
        raise RuntimeError(f"{target}: {head!r}")
    return zlib.crc32(body)


with ThreadPoolExecutor(16) as visitors:
    go_idle(sum(visitors.map(visit, range(scaled(2000)))))
