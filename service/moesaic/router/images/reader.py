"""Turns a request's images into patches, off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import blake2b
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache

from moesaic.core.errors import InvalidRequestError
from moesaic.core.settings import Settings
from moesaic.core.vision_config import VisionConfig
from moesaic.router.images.decoding import BadImageError, decode, open_image
from moesaic.router.images.patching import Picture, count_tokens, cut_up
from moesaic.router.images.urls import Downloads, is_data_url, read_data_url
from moesaic.router.request import ImagePart

T = TypeVar("T")

CACHE_BYTES = 256 * 2**20  # a chat sends its earlier images again with every turn
_THREADS = 4  # which also bounds memory: the largest image takes over 1 GiB while it is decoded


class _File(NamedTuple):
    data: bytes
    digest: bytes
    tokens: int


class ImageReader:
    """Use it on one event loop."""

    def __init__(self, config: VisionConfig, settings: Settings, max_bytes: int) -> None:
        self._config, self._settings, self._max_bytes = config, settings, max_bytes
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._pictures: LRUCache[bytes, Picture] = LRUCache(
            CACHE_BYTES, lambda picture: sum(len(part.patches) for part in picture.parts)
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def read(self, parts: Sequence[ImagePart], context: int) -> list[Picture]:
        """Decode nothing until the headers show that all the images can be served."""
        if len(parts) > (most := self._settings.max_images):
            raise InvalidRequestError(
                parts[most].field, f"is image {most + 1} of {len(parts)}; the limit is {most}"
            )
        downloads = Downloads(self._settings.allowed_media_domains, self._max_bytes)
        try:
            files = await _map(self._open, ((part, downloads) for part in parts))
        finally:
            await downloads.close()
        tokens = 0
        for part, file in zip(parts, files, strict=True):
            if (tokens := tokens + file.tokens) >= context:
                raise InvalidRequestError(
                    part.field,
                    f"brings the images to {tokens} tokens, which do not fit the context of "
                    f"{context}. Send fewer or smaller images.",
                )
        distinct = {file.digest: (part, file) for part, file in zip(parts, files, strict=True)}
        cut = await _map(self._cut_up, distinct.values())
        pictures = dict(zip(distinct, cut, strict=True))
        return [pictures[file.digest] for file in files]

    async def _open(self, part: ImagePart, downloads: Downloads) -> _File:
        source = part.source

        def inspect() -> _File:
            data = read_data_url(source) if isinstance(source, str) else source
            tokens = count_tokens(open_image(data).size, self._config)
            return _File(data, blake2b(data, digest_size=16).digest(), tokens)

        with _blaming(part):
            if isinstance(source, str) and not is_data_url(source):
                source = await downloads.fetch(source)
            return await self._in_thread(inspect)

    async def _cut_up(self, part: ImagePart, file: _File) -> Picture:
        picture = self._pictures.get(file.digest)
        if picture is None:
            with _blaming(part):
                picture = await self._in_thread(
                    lambda: cut_up(decode(open_image(file.data)), self._config)
                )
            with suppress(ValueError):  # larger than the whole cache
                self._pictures[file.digest] = picture
        return picture

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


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
