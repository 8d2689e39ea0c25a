"""A router's connection to one shard."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, Self

import grpc

from moesaic.core.control import Command, ServerState
from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.core.sequence import Lender, SequenceRequest
from moesaic.core.shard import ShardInfo, ShardStats
from moesaic.router.dispatch.connection import SequenceListener
from moesaic.router.dispatch.prefixes import PrefixRecord
from moesaic.rpc import frames
from moesaic.rpc.internal import shard_pb2 as pb
from moesaic.rpc.internal import shard_pb2_grpc

logger = logging.getLogger(__name__)

_STATS_TIMEOUT_S = 2.0


class ShardClient:
    """The gRPC `ShardConnection`. Use it on the event loop that connected it."""

    def __init__(
        self, channel: grpc.aio.Channel, stub: Any, call: Any, info: ShardInfo, lender: Lender
    ) -> None:
        self.lender, self._metadata = lender, frames.credentials(lender.secret)
        self._told_of_drain = self._ended = False
        self.info = info
        self.accepting = True
        self.prefixes = PrefixRecord(info)
        self.others_load = 0
        self.state = ServerState()
        self.on_state: Callable[[], None] = lambda: None
        self._outcomes: dict[int, asyncio.Future[pb.Outcome | None]] = {}
        self._numbers = count()
        self._channel = channel
        self._stub = stub
        self._call = call
        self._listeners: dict[str, tuple[SequenceListener, SequenceRequest]] = {}
        self._outbox: asyncio.Queue[Iterable[pb.RouterFrame]] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def connect(cls, address: str, secret: str, timeout_s: float = 10.0) -> Self:
        """Connect to a ShardServer at "host:port", or raise UnavailableError."""
        channel = grpc.aio.insecure_channel(address, options=frames.CLIENT_OPTIONS)
        make_stub: Callable[..., Any] = shard_pb2_grpc.ShardServiceStub
        stub = make_stub(channel)
        call = stub.Connect(metadata=frames.credentials(secret))
        try:
            async with asyncio.timeout(timeout_s):
                greeting, state = await call.read(), await call.read()
        except BaseException as error:
            await channel.close()
            if isinstance(error, grpc.aio.AioRpcError | TimeoutError):
                raise UnavailableError(f"The shard at {address} does not answer.") from error
            raise
        client = cls(
            channel, stub, call, frames.decode_info(greeting.info), Lender(address, secret)
        )
        client._dispatch(state)
        return client

    @property
    def load(self) -> int:
        return len(self._listeners)

    @property
    def closed(self) -> bool:
        return self._reader.done()

    def submit(self, requests: Sequence[SequenceRequest], listener: SequenceListener) -> None:
        if not self.accepting:
            raise UnavailableError("The shard takes no new requests.")
        self._outbox.put_nowait([frames.encode_submit(requests)])
        for request in requests:
            self._listeners[request.id] = listener, request

    def abort(self, ids: Sequence[str]) -> None:
        if open_ids := [id_ for id_ in ids if self._listeners.pop(id_, None) is not None]:
            self._outbox.put_nowait([pb.RouterFrame(abort=pb.Abort(ids=open_ids))])
            self._hang_up_if_drained()

    async def command(self, command: Command) -> str:
        outcome, number = None, next(self._numbers)
        if not self._ended:
            message = pb.Command(number=number, json=command.model_dump_json())
            self._outbox.put_nowait([pb.RouterFrame(command=message)])
            self._outcomes[number] = asyncio.get_running_loop().create_future()
            outcome = await asyncio.shield(self._outcomes[number])
        if outcome is None:
            raise UnavailableError("A group stopped before it had done that.")
        if outcome.problem:
            raise InvalidRequestError(outcome.field, outcome.problem)
        return outcome.report

    async def fetch_stats(self) -> ShardStats:
        async def ask() -> Any:
            return await self._stub.GetStats(
                pb.GetStatsRequest(), timeout=_STATS_TIMEOUT_S, metadata=self._metadata
            )

        # A channel that closes cancels its calls, and that must not cancel our caller.
        [stats] = await asyncio.gather(ask(), return_exceptions=True)
        if isinstance(stats, BaseException):
            raise UnavailableError("The shard did not report its statistics.") from stats
        return frames.decode_stats(stats)

    def drain(self) -> None:
        self.accepting = False
        self._hang_up_if_drained()

    async def close(self) -> None:
        self.accepting = False
        self._call.cancel()
        await asyncio.wait([self._reader])

    def _hang_up_if_drained(self) -> None:
        if not self.accepting and not self._listeners:
            self._call.cancel()

    async def _read(self) -> None:
        writer = asyncio.create_task(self._write())
        try:
            while (frame := await self._call.read()) is not grpc.aio.EOF:
                self._dispatch(frame)
                self._hang_up_if_drained()
        except grpc.aio.AioRpcError as error:
            logger.warning("Lost a shard: %s", error.details())
        except Exception:
            logger.exception("Dropping a shard whose frame could not be handled")
        finally:  # also after our own hang-up, which read() raises as a cancellation
            self.accepting, self._ended = False, True
            writer.cancel()
            while self._outcomes:
                self._outcomes.popitem()[1].set_result(None)
            listeners, self._listeners = self._listeners, {}
            for listener in dict.fromkeys(listener for listener, _ in listeners.values()):
                listener.on_lost(planned=self._told_of_drain)
            await self._channel.close()

    async def _write(self) -> None:
        # The reader sees the same failure, and reports it.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                for frame in await self._outbox.get():
                    await self._call.write(frame)

    def _dispatch(self, frame: pb.ShardFrame) -> None:
        listeners = self._listeners
        match frame.WhichOneof("kind"):
            case "step":
                for update in frames.decode_step(frame.step):
                    # An aborted sequence may have had a frame on the way.
                    if update.id in listeners:
                        listener, _ = listeners[update.id]
                        if update.is_last:
                            del listeners[update.id]
                        listener.on_update(update)
            case "rejection":
                error = InvalidRequestError(frame.rejection.field, frame.rejection.problem)
                for id_ in frame.rejection.ids:
                    if id_ in listeners:
                        listener, _ = listeners.pop(id_)
                        listener.on_error(error)
            case "patches_wanted":
                ids, digests = frame.patches_wanted.ids, frame.patches_wanted.digests
                if requests := [listeners[id_][1] for id_ in ids if id_ in listeners]:
                    self._outbox.put_nowait(frames.encode_patches(requests, set(digests)))
                    self._outbox.put_nowait([frames.encode_submit(requests)])
            case "bulletin":
                self.others_load = frame.bulletin.others_load
                for prompt in frame.bulletin.prompts:
                    self.prefixes.add(list(prompt.keys))
            case "state":
                old, self.state = self.state, ServerState.model_validate_json(frame.state)
                if self.state.cache_key != old.cache_key:
                    self.prefixes = PrefixRecord(self.info)
                self.on_state()
            case "outcome":
                self._outcomes.pop(frame.outcome.number).set_result(frame.outcome)
            case "draining":
                self.accepting, self._told_of_drain = False, True
