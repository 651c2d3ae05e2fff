"""Fills Redis with generations of sessions, each of another size, and deletes all but a twelfth of the one before."""

from collections.abc import Iterable
from itertools import islice

from load import go_idle, once_listening, random_for, scaled, unix_socket

GENERATION_BYTES = 120 << 20
connection = once_listening(lambda: unix_socket("redis.sock"))
replies = connection.makefile("rb")


def encoded(words: tuple[bytes, ...]) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join([b"$%d\r\n%s\r\n" % (len(word), word) for word in words])


def pipeline(commands: Iterable[tuple[bytes, ...]]) -> int:
    """The sum of the replies, which must all be numbers."""
    total, remaining = 0, iter(commands)
    while batch := list(islice(remaining, 400)):
        connection.sendall(b"".join(map(encoded, batch)))
        total += sum(int(replies.readline().removeprefix(b":")) for _ in batch)
    return total


total, previous = 0, list[bytes]()
for generation, size in enumerate([150, 3000, 400, 9000, 1000, 20_000]):
    random = random_for(generation)
    keys = [b"session:%d:%d" % (generation, n) for n in range(scaled(min(120_000, GENERATION_BYTES // size)))]
    total += pipeline((b"SETNX", key, bytes(random.randrange(size // 2, size * 3 // 2))) for key in keys)
    total += pipeline((b"APPEND", key, bytes(size // 4)) for key in keys[::10])
    total += pipeline((b"DEL", key) for key in previous if random.randrange(12))
    previous = keys
go_idle(total + pipeline((b"DEL", key) for key in previous))
