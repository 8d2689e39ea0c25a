"""Keeps the end of a prompt, for a request with truncate_prompt_tokens."""

from collections.abc import Callable, Sequence, Sized
from itertools import accumulate

from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import Image
from moesaic.router.request.generation_request import GenerationRequest
from moesaic.router.request.images.patching import Picture

_CHARS_A_TOKEN = 8  # a first guess, on the high side
_MOST_MESSAGES = 2**16
_MARGIN = 4096  # tokens. Those just after a cut in the text may not be the whole text's.


def tokens_to_keep(request: GenerationRequest, context: int) -> int | None:
    keep = request.truncate_prompt_tokens
    if keep == -1:
        # A default gives way to the prompt, and a max_tokens that cannot fit is refused later.
        output = request.max_tokens or min(request.default_max_tokens or 1, context // 2)
        output = max(output, request.min_tokens)
        return context - (output if output < context else 1)
    if keep is not None and keep > context:
        raise InvalidRequestError(
            "truncate_prompt_tokens", f"may be at most the context, {context}, got {keep}"
        )
    return keep


def most_messages(context: int, truncate_prompt_tokens: int | None) -> int:
    """The most messages in a chat. All are rendered before truncation, so that has a limit too."""
    return context if truncate_prompt_tokens is None else max(context, _MOST_MESSAGES)


def without_far_start(
    text: str, keep: int, encode: Callable[[str], Sized], image_marker: str | None
) -> str:
    """Drop text that is sure not to be kept, so that tokenising costs what `keep` does.

    Every image keeps its marker.
    """
    size = _CHARS_A_TOKEN * (keep + _MARGIN)
    while 2 * size < len(text):
        if len(encode(end := text[-size:])) >= keep + _MARGIN:
            if image_marker is None:
                return end
            return image_marker * (text.count(image_marker) - end.count(image_marker)) + end
        size *= 2
    return text


def last_tokens(
    ids: Sequence[int], images: Sequence[Image], pictures: Sequence[Picture], keep: int
) -> tuple[Sequence[int], tuple[Image, ...]]:
    """Keep the last `keep` tokens and their images.

    A picture that the cut reaches goes as a whole. `images` are the parts of `pictures`.
    """
    if len(ids) <= keep:
        return ids, tuple(images)
    cut, dropped = len(ids) - keep, 0
    for end in accumulate(len(picture.parts) for picture in pictures):
        if images[dropped].start > cut:
            break
        cut, dropped = max(cut, images[end - 1].end), end
    return ids[cut:], tuple(each._replace(start=each.start - cut) for each in images[dropped:])
