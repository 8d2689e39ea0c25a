"""Turns a request's images into patches, off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import blake2b
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache

from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import Image, require_range
from moesaic.core.settings import Settings
from moesaic.core.shard import ShardInfo
from moesaic.core.vision_config import Scaling, VisionConfig
from moesaic.host.heap import return_large_blocks_when_freed
from moesaic.router.request.generation_request import GenerationRequest
from moesaic.router.request.images.decoding import BadImageError, decode, open_image
from moesaic.router.request.images.patching import Picture, count_tokens, cut_up
from moesaic.router.request.images.urls import Downloads, is_data_url, read_data_url
from moesaic.text.chats import ImagePart

T = TypeVar("T")

CACHE_BYTES = 256 * 2**20  # a chat sends its earlier images again with every turn
_THREADS = 4  # which also bounds memory: the largest image takes over 1 GiB while it is decoded
# A step holds at least one layer of the tower, which on a CPU would take minutes at Qwen's limit.
_CPU_TOKENS = 2048


class _File(NamedTuple):
    data: bytes
    digest: bytes
    tokens: int
    config: VisionConfig
    bounds: Scaling | None
    salt: bytes


class ImageReader:
    """Fetches, decodes and caches requests' images. Use it on one event loop."""

    def __init__(self, config: VisionConfig, settings: Settings, max_bytes: int) -> None:
        self._config, self._settings, self._max_bytes = config, settings, max_bytes
        self._on_cpu = config
        is_bounded = settings.max_image_tokens or settings.max_pixels
        if not is_bounded and isinstance(config.sizing, Scaling):
            self._on_cpu = config.within(_CPU_TOKENS)
        return_large_blocks_when_freed()
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._pictures: LRUCache[bytes, Picture] = LRUCache(
            CACHE_BYTES, lambda picture: sum(len(part.patches) for part in picture.parts)
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def read(
        self,
        parts: Sequence[ImagePart],
        shard: ShardInfo,
        request: GenerationRequest,
        keep: int | None,
    ) -> list[Picture]:
        """Return each image's patches, decoding none until the headers show that all can be served.

        Those that cannot be within the last `keep` tokens are not decoded, and have no patches.
        Every digest takes in the request's salt, so that no cache of images is shared across salts.
        """
        if len(parts) > (most := self._settings.max_images):
            raise InvalidRequestError(
                parts[most].field, f"is image {most + 1} of {len(parts)}; the limit is {most}"
            )
        config = self._on_cpu if shard.device == "cpu" else self._config
        shared = config, _own_bounds(request, config), request.handling.salt
        # All downloads come first, or waiting for a thread would use up their time.
        with_files = await self._download(parts)
        files = await _map(self._open, ((part, *shared) for part in with_files))
        wanted = list(zip(parts, files, strict=True))
        if keep is None:
            _require_room(wanted, shard.max_model_len)
        else:
            from_last = accumulate(file.tokens for file in reversed(files))
            del wanted[: sum(tokens > keep for tokens in from_last)]
        distinct = {file.digest: (part, file) for part, file in wanted}
        cut = await _map(self._cut_up, distinct.values())
        pictures = dict(zip(distinct, cut, strict=True))
        return [pictures.get(each.digest) or Picture((Image(0, 1, each.tokens),)) for each in files]

    async def _download(self, parts: Sequence[ImagePart]) -> list[ImagePart]:
        downloads = Downloads(self._settings.allowed_media_domains, self._max_bytes)

        async def fetched(part: ImagePart) -> ImagePart:
            if isinstance(part.source, bytes) or is_data_url(part.source):
                return part
            with _blaming(part):
                return ImagePart(part.field, await downloads.fetch(part.source))

        try:
            return await _map(fetched, zip(parts))
        finally:
            await downloads.close()

    async def _open(
        self, part: ImagePart, config: VisionConfig, bounds: Scaling | None, salt: bytes
    ) -> _File:
        def inspect() -> _File:
            data = read_data_url(part.source) if isinstance(part.source, str) else part.source
            tokens = count_tokens(open_image(data).size, config, bounds)
            digest = blake2b(f"{config.max_tokens} {bounds}:".encode(), digest_size=16, key=salt)
            digest.update(data)
            return _File(data, digest.digest(), tokens, config, bounds, salt)

        with _blaming(part):
            return await self._in_thread(inspect)

    async def _cut_up(self, part: ImagePart, file: _File) -> Picture:
        picture = self._pictures.get(file.digest)
        if picture is None:
            with _blaming(part):
                picture = await self._in_thread(
                    lambda: cut_up(decode(open_image(file.data)), file.config, file.bounds)
                )
            if file.salt:
                parts = (each._replace(digest=each.digest + file.salt) for each in picture.parts)
                picture = picture._replace(parts=tuple(parts))
            with suppress(ValueError):  # larger than the whole cache
                self._pictures[file.digest] = picture
        return picture

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


def _own_bounds(request: GenerationRequest, config: VisionConfig) -> Scaling | None:
    """A request's own pixel bounds, capped by the server's, which the memory plan relies on."""
    least, most, sizing = request.min_pixels, request.max_pixels, config.sizing
    if least is None and most is None:
        return None
    if not isinstance(sizing, Scaling):
        field = "max_pixels" if most else "min_pixels"
        raise InvalidRequestError(
            field, "cannot apply, as this model sizes images by tokens or cuts them into squares"
        )
    most = min(most or sizing.max_pixels, sizing.max_pixels)
    require_range("min_pixels", least or 0, 0, most)
    return Scaling(min(sizing.min_pixels, most) if least is None else least, most)


def _require_room(files: Iterable[tuple[ImagePart, _File]], context: int) -> None:
    tokens = 0
    for part, file in files:
        if (tokens := tokens + file.tokens) >= context:
            raise InvalidRequestError(
                part.field,
                f"brings the images to {tokens} tokens, which do not fit the context of "
                f"{context}. Send fewer or smaller images.",
            )


@contextmanager
def _blaming(part: ImagePart) -> Iterator[None]:
    try:
        yield
    except BadImageError as error:
        raise InvalidRequestError(part.field, str(error)) from None


async def _map(job: Callable[..., Awaitable[T]], arguments: Iterable[tuple[Any, ...]]) -> list[T]:
    """Run a few at a time, so that another request need not queue behind all of these."""
    turns = asyncio.Semaphore(_THREADS)

    async def in_turn(own: tuple[Any, ...]) -> T:
        async with turns:
            return await job(*own)

    tasks = [asyncio.create_task(in_turn(own)) for own in arguments]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
