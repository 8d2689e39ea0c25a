"""A relay on loopback that stands before shards, and can cut a link."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial


@dataclass(eq=False)
class Link:
    """One connection. A silent one loses all bytes, and neither end hears that the other left."""

    port: int
    ends: tuple[asyncio.StreamWriter, asyncio.StreamWriter]
    silent: bool = False
    bytes_left: float = math.inf  # until it is reset

    def reset(self):
        for end in self.ends:
            end.transport.abort()

    async def carry(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                self.bytes_left -= len(data)
                if self.bytes_left < 0:
                    break
                if not self.silent:
                    writer.write(data)
                    await writer.drain()
        if not self.silent:
            self.reset()


class LinkRelay:
    def __init__(self):
        self.links, self.joined = [], 0
        self.servers = {}  # by the port that each leads to
        self.on_link = lambda link: None

    async def start(self):
        """Return the port at which `relayed` asks."""
        self._desk = await asyncio.start_server(self._tell_port, "127.0.0.1")
        return _port_of(self._desk)

    async def _tell_port(self, reader, writer):
        port = int(await reader.readline())
        if port not in self.servers:
            self.servers[port] = await asyncio.start_server(partial(self._join, port), "127.0.0.1")
        writer.write(b"%d\n" % _port_of(self.servers[port]))
        writer.close()

    async def _join(self, port, reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            writer.transport.abort()
            return
        self.links.append(link := Link(port, (writer, far_writer)))
        self.joined += 1
        self.on_link(link)
        await asyncio.gather(link.carry(reader, far_writer), link.carry(far_reader, writer))
        link.reset()
        self.links.remove(link)


async def relayed(desk, address):
    """The relay's address for this one."""
    reader, writer = await asyncio.open_connection("127.0.0.1", desk)
    writer.write(f"{address.removeprefix('127.0.0.1:')}\n".encode())
    port = int(await reader.readline())
    writer.close()
    return f"127.0.0.1:{port}"


def _port_of(server):
    return server.sockets[0].getsockname()[1]
