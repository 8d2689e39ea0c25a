"""A call's progress bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from tqdm.auto import tqdm

UseTqdm = bool | Callable[..., Any]
Advance = Callable[[int, int, int], None]  # takes what has ended, and its tokens in and out

_RATES_S = 0.1


@contextmanager
def progress(use_tqdm: UseTqdm, total: int) -> Iterator[Advance]:
    if not use_tqdm:
        yield lambda *_: None
        return
    began = shown_at = time.monotonic()
    read = written = 0

    def show_rates() -> None:
        seconds = time.monotonic() - began
        rates = f"{read / seconds:,.0f} tokens/s in, {written / seconds:,.0f} out"
        bar.set_postfix_str(rates, refresh=False)

    def advance(ended: int, tokens_in: int, tokens_out: int) -> None:
        nonlocal read, written, shown_at
        read, written = read + tokens_in, written + tokens_out
        if (now := time.monotonic()) - shown_at > _RATES_S:
            shown_at = now
            show_rates()
        bar.update(ended)

    make = use_tqdm if callable(use_tqdm) else tqdm
    with closing(make(total=total, desc="Processed prompts", dynamic_ncols=True)) as bar:
        yield advance
        show_rates()
