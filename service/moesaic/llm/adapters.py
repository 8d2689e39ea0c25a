"""The adapters that calls ask for, which are loaded at their first use."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from moesaic.llm.inputs import InputError, blaming, one_each
from moesaic.offline.service import LocalService

KEPT = 32  # in host memory between calls. A trainer brings a new one at every step.


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter: a folder, a name on the hub, or without a path one of `lora_modules`."""

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] = ""
    base_model_name: str | None = None  # changes nothing
    load_inplace: bool = False  # read its files again


Loras = LoRARequest | Sequence[LoRARequest | None] | None


def one_lora_each(given: Loras, count: int) -> Sequence[LoRARequest | None]:
    loras = one_each("lora_request", given, count)
    if not all(isinstance(each, LoRARequest | None) for each in loras):
        raise InputError("lora_request: must be moesaic.LoRARequest")
    return loras


def served_name(lora: LoRARequest | None) -> str:
    """All three fields count, so an id that is used twice cannot pick the wrong adapter."""
    if lora is None:
        return ""
    path = os.fspath(lora.lora_path)
    return f"{lora.lora_name} ({lora.lora_int_id}, {path})" if path else lora.lora_name


class CallAdapters:
    """Use it on the service's event loop."""

    def __init__(self, service: LocalService) -> None:
        self._service, self._changing = service, asyncio.Lock()
        self._recent: dict[str, None] = {}  # the least recent first
        self._calls = Counter[str]()

    @asynccontextmanager
    async def loaded(self, loras: Iterable[LoRARequest | None]) -> AsyncIterator[None]:
        wanted = [each for each in dict.fromkeys(loras) if each]
        self._calls.update(names := [served_name(each) for each in wanted])
        try:
            if wanted:
                async with self._changing:
                    with blaming():
                        await self._load(wanted)
            yield
        finally:
            self._calls -= Counter(names)

    async def _load(self, wanted: Sequence[LoRARequest]) -> None:
        service, served = self._service, self._service.router.adapters
        if not service.settings.enable_lora:
            raise InputError("lora_request: needs LLM(..., enable_lora=True)")
        for lora in wanted:
            name, path = served_name(lora), os.fspath(lora.lora_path)
            if not path:
                if name not in served:
                    raise InputError(f"lora_request: {name!r} needs a lora_path")
                continue
            self._recent[name] = self._recent.pop(name, None)  # first, since a load outlives Ctrl-C
            if lora.load_inplace or name not in served:
                await service.run(partial(served.load, name, path, replace=True))
        for name in list(self._recent)[:-KEPT]:
            if name not in self._calls:
                if name in served:
                    await service.run(partial(served.unload, name))
                del self._recent[name]
