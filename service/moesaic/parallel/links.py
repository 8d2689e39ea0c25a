"""The sockets over which a step is agreed and handed out. No tensor travels here.

Unlike a collective, a socket can be slept on for any time, and together with other things.
"""

import hmac
import select
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from moesaic.core.rank_info import RankInfo

_NUMBER = struct.Struct("!I")
_HELLO_S = 5.0


class Channel(Protocol):
    def send(self, message: bytes) -> None: ...

    def receive(self) -> bytes: ...


class Link:
    """Carries whole messages between this rank and one other."""

    def __init__(self, connection: socket.socket, rank: int) -> None:
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._rank = connection, rank

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: bytes) -> None:
        self._connection.sendall(_NUMBER.pack(len(message)) + message)

    def has_message(self, timeout_s: float = 0) -> bool:
        waiting = select.poll()
        waiting.register(self._connection, select.POLLIN)
        return bool(waiting.poll(timeout_s * 1000))

    def receive(self) -> bytes:
        # Never reads ahead, so the socket is readable exactly when a message waits.
        return self._read(*_NUMBER.unpack(self._read(_NUMBER.size)))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._connection.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionError(f"Rank {self._rank} has closed its connection")
            data += more
        return data


@dataclass(frozen=True, slots=True)
class Links:
    """A rank's links: a shard's first rank has peers and followers, and the others a leader."""

    peers: Sequence[Link] = ()  # the leaders of the other shards
    followers: Sequence[Link] = ()
    leader: Link | None = None


def listen(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


def connect(
    rank_info: RankInfo,
    listener: socket.socket,
    addresses: Sequence[tuple[str, int]],
    shard: range,
    leaders: range,
) -> Links:
    """Link this rank to those it steps with. Of two ranks, the higher one calls."""

    def call(rank: int) -> Link:
        connection = socket.create_connection(addresses[rank])
        connection.sendall(rank_info.secret + _NUMBER.pack(rank_info.rank))
        return Link(connection, rank)

    if rank_info.rank != shard[0]:
        return Links(leader=call(shard[0]))
    links = {rank: call(rank) for rank in leaders if rank < rank_info.rank}
    others = [rank for rank in leaders if rank != rank_info.rank]
    while len(links) < len(others) + len(shard) - 1:
        connection, _ = listener.accept()
        if (caller := _greet(connection, rank_info.secret)) is not None:
            links[caller] = Link(connection, caller)
    return Links([links[rank] for rank in others], [links[rank] for rank in shard[1:]])


def _greet(connection: socket.socket, secret: bytes) -> int | None:
    """Return the caller's rank, or hang up on what is no rank of this group."""
    connection.settimeout(_HELLO_S)
    with suppress(OSError, struct.error):
        hello = connection.recv(len(secret) + _NUMBER.size)
        if hmac.compare_digest(hello[: len(secret)], secret):
            return int(*_NUMBER.unpack(hello[len(secret) :]))
    connection.close()
    return None
