"""Serves one shard to any number of routers."""

import asyncio
import contextlib
import hmac
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from cachetools import LRUCache

from moesaic.core.control import ServerState
from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.core.loans import PageExchange
from moesaic.core.sequence import Lender, SequenceRequest, SequenceUpdate
from moesaic.core.shard import Role, Shard
from moesaic.rpc import frames, loans
from moesaic.rpc.bulletins import Bulletins
from moesaic.rpc.commands import RouterCommands
from moesaic.rpc.internal import shard_pb2 as pb
from moesaic.rpc.internal import shard_pb2_grpc

logger = logging.getLogger(__name__)

_FLUSH_S = 1.0  # for the last frames and statuses to leave
PATCH_CACHE_BYTES = 256 * 2**20
MAX_UNSENT_FRAMES = 8192  # a router this far behind is dropped, and continues its sequences later


class _OnlyRouters(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Refuses a call without the secret, before any of its messages is read."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "")
        if hmac.compare_digest(given.encode(errors="replace"), self._secret):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: object, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Only routers may call a shard.")


class _RouterLink:
    """One router's stream."""

    def __init__(self, shard: Shard, hold: asyncio.Lock) -> None:
        self.outbox: asyncio.Queue[pb.ShardFrame | None] = asyncio.Queue()  # None ends it
        self.cached_tokens: dict[str, int] = {}  # as last sent, for each open sequence
        self.patches: dict[bytes, list[bytes]] = {}  # by digest, for its next submit
        self.commands = RouterCommands(shard, hold, self.outbox.put_nowait)

    @property
    def open_ids(self) -> Sized:
        return self.cached_tokens

    def send(self, frame: pb.ShardFrame) -> None:
        self.outbox.put_nowait(frame)

    def reject(self, ids: list[str], error: InvalidRequestError) -> None:
        rejection = pb.Rejection(ids=ids, field=error.field, problem=error.problem)
        self.send(pb.ShardFrame(rejection=rejection))


class ShardServer:
    """A shard's gRPC server.

    All state lives on the event loop that calls `start`. The shard's thread only posts to it.
    """

    def __init__(
        self, shard: Shard, secret: str, role: Role = "", pages: PageExchange | None = None
    ) -> None:
        self._secret, self._role, self._pages = secret, role, pages
        self._borrowing: set[asyncio.Task[None]] = set()
        self.failure: BaseException | None = None
        self._shard = shard
        self._server: grpc.aio.Server | None = None
        self._links: set[_RouterLink] = set()
        self._bulletins = Bulletins(shard.info, self._links)
        self._owners: dict[str, _RouterLink] = {}
        # A sequence holds its own images too, since preemption may need them again.
        self._patches: LRUCache[bytes, bytes] = LRUCache(PATCH_CACHE_BYTES, len)
        self._no_links = asyncio.Event()
        self._no_links.set()
        self._stopping = False
        self._state, self._hold = ServerState(), asyncio.Lock()

    async def start(self, host: str) -> str:
        """Start the shard, listen on a free port of `host`, and return "host:port"."""
        server = grpc.aio.server(
            interceptors=[_OnlyRouters(self._secret)],
            options=(*frames.CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)),
        )
        register: Callable[..., None] = shard_pb2_grpc.add_ShardServiceServicer_to_server
        register(self, server)
        if ":" in host:
            host = f"[{host}]"
        try:
            port = server.add_insecure_port(f"{host}:0")
        except RuntimeError:
            raise StartupError(f"The shard cannot listen on {host}.") from None
        post = partial(_post, asyncio.get_running_loop())
        self._shard.watch(partial(post, self._on_state))
        self._shard.start(partial(post, self._on_step), partial(post, self._on_failure))
        self._server = server
        await server.start()
        return f"{host}:{port}"

    async def stop(self, grace_s: float, handover_s: float = 0) -> None:
        """Let open sequences finish for `grace_s`, and hang up on the rest.

        For the first `handover_s` of that, routers are not told, and may go on sending.
        The shard steps on, since the other shards of its group may still need its experts.
        """
        if self._server is None or self._stopping:
            return
        self._stopping = True
        # Waiting for routers to hang up, not for an empty shard, also serves what is on the wire.
        await self._wait_for_routers(handover_s)
        for link in self._links:
            link.outbox.put_nowait(pb.ShardFrame(draining=pb.Draining()))
        await self._wait_for_routers(grace_s - handover_s)
        for link in list(self._links):
            self._drop(link)
        if self._role == "prefill":  # routers leave before the last pages are asked for
            await asyncio.sleep(_FLUSH_S)
        await self._server.stop(_FLUSH_S)

    async def Connect(self, requests: AsyncIterator[pb.RouterFrame], context: Any) -> None:
        if self.failure is None and not self._stopping:
            link = _RouterLink(self._shard, self._hold)
            link.send(pb.ShardFrame(state=self._state.model_dump_json()))
            self._links.add(link)
            self._bulletins.greet(link)
            self._no_links.clear()
            reader = asyncio.create_task(self._read(requests, link))
            try:
                info = replace(self._shard.info, role=self._role)
                await context.write(pb.ShardFrame(info=frames.encode_info(info)))
                while (frame := await link.outbox.get()) is not None:
                    await context.write(frame)
            except (grpc.aio.InternalError, grpc.aio.UsageError):
                return  # the router went away during a write
            finally:
                reader.cancel()
                self._drop(link)
        context.set_code(grpc.StatusCode.UNAVAILABLE)
        context.set_details("the shard stopped" if self.failure is None else "the shard failed")

    async def GetStats(self, request: pb.GetStatsRequest, context: Any) -> pb.Stats:
        return frames.encode_stats(self._shard.stats)

    async def Lend(self, requests: object, context: Any) -> None:
        await loans.lend(self._pages, self._shard.info.page_format, context)

    async def _wait_for_routers(self, limit_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._no_links.wait(), limit_s)

    async def _read(self, requests: AsyncIterator[pb.RouterFrame], link: _RouterLink) -> None:
        try:
            async for frame in requests:
                if link not in self._links:
                    break
                if frame.HasField("submit"):
                    self._submit(frame.submit, link)
                elif frame.HasField("patches"):
                    link.patches.setdefault(frame.patches.digest, []).append(frame.patches.values)
                elif frame.HasField("command"):
                    link.commands.start(frame.command)
                else:
                    self._abort(frame.abort.ids, link)
        except Exception:
            logger.exception("Dropping a router whose frame could not be handled")
        finally:
            self._drop(link)

    def _submit(self, message: pb.Submit, link: _RouterLink) -> None:
        ids = [sequence.id for sequence in message.sequences]
        if (patches := self._find_patches(message, ids, link)) is None:
            return
        try:
            if len(set(ids)) < len(ids) or not self._owners.keys().isdisjoint(ids):
                raise InvalidRequestError("id", "is already in use")
            requests = frames.decode_submit(message, patches)
            if self._pages and requests and (lender := requests[0].lender):
                task = asyncio.create_task(self._borrow(self._pages, lender, requests, link))
                self._borrowing.add(task)
                task.add_done_callback(self._borrowing.discard)
            else:
                self._shard.submit(requests)
        except InvalidRequestError as error:
            link.reject(ids, error)
            return
        for id_ in ids:
            self._owners[id_] = link
            link.cached_tokens[id_] = 0
        self._bulletins.note_prompts(link, requests)

    async def _borrow(
        self,
        pages: PageExchange,
        lender: Lender,
        requests: list[SequenceRequest],
        link: _RouterLink,
    ) -> None:
        """Fetch their pages, and queue those that are still open, whether or not the pages came."""
        try:
            lend = partial(loans.loan_from, lender, self._shard.info.page_format)
            await pages.borrow(requests, lend)
        except Exception:
            logger.exception("A transfer broke off")
        try:
            if still_open := [each for each in requests if each.id in link.cached_tokens]:
                self._shard.submit(still_open)
        except InvalidRequestError as error:
            link.reject([each.id for each in still_open if self._release(each.id, link)], error)

    def _find_patches(
        self, message: pb.Submit, ids: list[str], link: _RouterLink
    ) -> dict[bytes, bytes] | None:
        """Return the patches of all its images, or ask the router for those that are missing."""
        sent = {digest: b"".join(link.patches.pop(digest)) for digest in list(link.patches)}
        needed = {image.digest for sequence in message.sequences for image in sequence.images}
        kept = {digest: self._patches[digest] for digest in needed if digest in self._patches}
        if missing := needed - kept.keys() - sent.keys():
            # With what came this time, so that evictions cannot make the exchange go on for ever.
            wanted = pb.PatchesWanted(ids=ids, digests=[*missing, *sent])
            link.outbox.put_nowait(pb.ShardFrame(patches_wanted=wanted))
            return None
        for digest, values in sent.items():
            if len(values) <= self._patches.maxsize:
                self._patches[digest] = values
        return kept | sent

    def _abort(self, ids: Iterable[str], link: _RouterLink) -> None:
        open_ids = [id_ for id_ in ids if self._release(id_, link)]
        if open_ids and self.failure is None:
            self._shard.abort(open_ids)

    def _release(self, id_: str, link: _RouterLink) -> bool:
        """Forget a sequence. False if it has ended already, or is another router's."""
        if link.cached_tokens.pop(id_, None) is None:
            return False
        del self._owners[id_]
        self._bulletins.note_load()
        return True

    def _drop(self, link: _RouterLink) -> None:
        self._abort(list(link.cached_tokens), link)
        link.commands.close()
        link.outbox.put_nowait(None)
        self._links.discard(link)
        if not self._links:
            self._no_links.set()

    def _on_step(self, updates: list[SequenceUpdate]) -> None:
        for link in list(self._links):
            if own := [update for update in updates if update.id in link.cached_tokens]:
                link.outbox.put_nowait(frames.encode_step(own, link.cached_tokens))
                for update in own:
                    if update.is_last:
                        self._release(update.id, link)
            if link.outbox.qsize() > MAX_UNSENT_FRAMES:
                logger.warning("Dropping a router that does not read its frames")
                self._drop(link)

    def _on_state(self, state: ServerState) -> None:
        if state.cache_key != self._state.cache_key:
            self._bulletins.forget_prompts()
        self._state = state
        for link in self._links:
            link.send(pb.ShardFrame(state=state.model_dump_json()))

    def _on_failure(self, error: BaseException) -> None:
        self.failure = error
        for link in list(self._links):
            self._drop(link)


def _post(loop: asyncio.AbstractEventLoop, callback: Callable[[Any], None], value: object) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
        loop.call_soon_threadsafe(callback, value)
