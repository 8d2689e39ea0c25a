"""`moesaic.LLM`: a model that a Python program runs for itself."""

import logging
import operator
import os
import random
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from itertools import count
from typing import Any, Self, TypeVar

from moesaic.commands.launch.line import take_effect
from moesaic.commands.terminal import logging_as_asked
from moesaic.core.errors import MoesaicError
from moesaic.llm.adapters import CallAdapters, LoRARequest, Loras, one_lora_each, served_name
from moesaic.llm.arguments import launch_of
from moesaic.llm.background import Background
from moesaic.llm.generating import Asked, GenerateCall
from moesaic.llm.inputs import (
    Input,
    InputError,
    PromptType,
    blaming,
    chat_bytes,
    chat_list,
    in_cache_order,
    one_each,
    prompt_bytes,
    prompt_list,
    read_chat,
    read_prompt,
)
from moesaic.llm.outputs import RequestOutput
from moesaic.llm.params import SamplingParams, read_sampling, read_tokenization
from moesaic.llm.pooling import (
    CLASSIFY,
    EMBED,
    SCORE,
    ClassificationOutput,
    EmbeddingOutput,
    Item,
    PoolingCall,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
    Task,
    read_options,
)
from moesaic.llm.progress import Advance, UseTqdm, progress
from moesaic.llm.values import plain
from moesaic.offline.service import fetch_model
from moesaic.router.api.rollouts import Sleep, WakeUp
from moesaic.router.control import actions, updates
from moesaic.router.control.plane import ControlPlane
from moesaic.router.request.sampling import MODEL_DEFAULTS

T = TypeVar("T")

Messages = Sequence[Mapping[str, Any]]
Sampling = SamplingParams | Sequence[SamplingParams] | None
Pooling = PoolingParams | Sequence[PoolingParams] | None


class LLM:
    """Loads a model into child processes. Keyword arguments are the flags of `moesaic serve`.

    Its GPUs are free after `close()`, a `with` block, or the last reference to it.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, seed: int | None = None, **settings: Any
    ) -> None:
        """With a `seed`, the same calls give the same samples in every run."""
        launch = launch_of({"model": model, **settings})
        has_own_log = logging.getLogger("moesaic").hasHandlers()
        with nullcontext() if has_own_log else logging_as_asked(launch):
            self.settings = fetch_model(take_effect(launch))
            self._background = Background(self.settings)
        self._service = self._background.service
        self._adapters = CallAdapters(self._service)
        self._seeds = None if seed is None else random.Random(operator.index(seed))
        self._ids = count()

    def close(self) -> None:
        """End the model's processes, and wait until they have gone."""
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Sampling = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Loras = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt. The outputs are in the prompts' order."""
        asked = self._ask(prompt_list(prompts), sampling_params, tokenization_kwargs, priority)
        return self._generate(asked, prompt_bytes, read_prompt, lora_request, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Sampling = None,
        use_tqdm: UseTqdm = True,
        lora_request: Loras = None,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",  # the template decides
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Reply to one chat or to many. Reasoning and tool calls stay in the text."""
        if chat_template not in (None, self.settings.chat_template):
            raise InputError("chat_template: pass it to LLM(), which reads it once")
        options = {
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        with blaming():
            options = {name: plain(name, value) for name, value in options.items()}
        asked = self._ask(chat_list(messages), sampling_params, tokenization_kwargs)
        return self._generate(
            asked, chat_bytes, partial(read_chat, options), lora_request, use_tqdm
        )

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Loras = None,
        pooling_params: Pooling = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Return each prompt's embedding. The model must pool, as with `runner="pooling"`."""
        cut = {"truncate_prompt_tokens": truncate_prompt_tokens, **(tokenization_kwargs or {})}
        return self._pool(EMBED, prompt_list(prompts), pooling_params, cut, lora_request, use_tqdm)

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Loras = None,
        pooling_params: Pooling = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Return each label's probability for each prompt."""
        cut = tokenization_kwargs or {}
        return self._pool(
            CLASSIFY, prompt_list(prompts), pooling_params, cut, lora_request, use_tqdm
        )

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Loras = None,
        pooling_params: Pooling = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Score each document against the one query, or against its own."""
        firsts, seconds = prompt_list(queries), prompt_list(documents)
        paired = firsts * len(seconds) if len(firsts) == 1 else firsts
        pairs = list(zip(one_each("queries", paired, len(seconds)), seconds, strict=True))
        cut = {"truncate_prompt_tokens": truncate_prompt_tokens, **(tokenization_kwargs or {})}
        return self._pool(SCORE, pairs, pooling_params, cut, lora_request, use_tqdm)

    def reset_prefix_cache(self) -> bool:
        self._change(actions.reset_prefix_cache)
        return True

    def sleep(self, level: int = 1) -> None:
        """Free the GPUs' memory once running sequences have ended. It needs `enable_sleep_mode`."""
        with blaming():
            level = Sleep.read({"level": plain("level", level)}).level
        self._change(partial(actions.sleep, level=level, mode="wait"))

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Take back the memory of "weights" or "kv_cache", or all."""
        with blaming():
            parts = WakeUp.read({"tags": plain("tags", tags or [])}).tags
        self._change(partial(actions.wake_up, tags=parts))

    def is_sleeping(self) -> bool:
        return bool(self._service.router.control.state.asleep)

    def reload_weights(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Load a folder's weights in place, by default the model's own."""
        path = os.path.abspath(os.path.expanduser(folder)) if folder else ""
        self._change(partial(updates.load_folder, path=path))

    def start_profile(self) -> None:
        """Trace every rank, into the folder that `profiler_config` names."""
        self._change(actions.start_profile)

    def stop_profile(self) -> None:
        self._change(actions.stop_profile)

    def get_default_sampling_params(self) -> SamplingParams:
        """Return what a call without `sampling_params` uses: the model's generation config."""
        config = self._service.router.generation_config
        names = (*MODEL_DEFAULTS, "presence_penalty", "frequency_penalty")
        params = SamplingParams(**{name: getattr(config.sampling, name) for name in names})
        params.max_tokens = config.max_new_tokens or params.max_tokens
        return params

    def get_tokenizer(self) -> Any:
        """Return the model's tokenizer as transformers loads it. That must be installed."""
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(self.settings.model)
        tokenizer.chat_template = self.settings.chat_template or tokenizer.chat_template
        return tokenizer

    def _ask(
        self,
        prompts: Sequence[Any],
        sampling: Sampling,
        tokenization: Mapping[str, Any] | None,
        priority: Sequence[int] | None = None,
    ) -> list[Asked]:
        sampling = self.get_default_sampling_params() if sampling is None else sampling
        all_params = one_each("sampling_params", sampling, len(prompts))
        priorities = one_each("priority", 0 if priority is None else [*priority], len(prompts))
        asked, read = [], {}
        for prompt, params, urgency in zip(prompts, all_params, priorities, strict=True):
            if id(params) not in read:
                with blaming():
                    request, n = read_sampling(params)
                    read[id(params)] = replace(request, **read_tokenization(tokenization)), n
            seed = self._seeds.getrandbits(63) if self._seeds and params.seed is None else None
            own = params.detokenize, seed, operator.index(urgency)
            request, n = read[id(params)]
            asked.append(Asked(str(next(self._ids)), prompt, request, n, *own))
        return asked

    def _generate(
        self,
        asked: Sequence[Asked],
        as_bytes: Callable[[Any], bytes],
        read: Callable[[Any], Input],
        lora_request: Loras,
        use_tqdm: UseTqdm,
    ) -> list[RequestOutput]:
        loras = one_lora_each(lora_request, len(asked))
        asked = [x._replace(model=served_name(y)) for x, y in zip(asked, loras, strict=True)]
        kinds = [(each.priority, each.model) for each in asked]
        order = in_cache_order([each.given for each in asked], as_bytes, kinds)
        call = GenerateCall(self._service, asked, read)
        return self._run(call, order, loras, use_tqdm, sum(each.n for each in asked))

    def _pool(
        self,
        task: Task[T],
        inputs: Sequence[Any],
        params: Pooling,
        tokenization: Mapping[str, Any],
        lora_request: Loras,
        use_tqdm: UseTqdm,
    ) -> list[PoolingRequestOutput[T]]:
        all_params = one_each("pooling_params", params, len(inputs))
        loras = one_lora_each(lora_request, len(inputs))
        models, items, read = list(map(served_name, loras)), [], {}
        for given, each, model in zip(inputs, all_params, models, strict=True):
            if (id(each), model) not in read:
                read[id(each), model] = read_options(each, {**tokenization, "model": model})
            items.append(Item(str(next(self._ids)), given, read[id(each), model]))
        order = in_cache_order(inputs, task.as_bytes, models)
        call = PoolingCall(self._service, items, task)
        return self._run(call, order, loras, use_tqdm, len(order))

    def _run(
        self,
        call: GenerateCall | PoolingCall[T],
        order: list[int],
        loras: Sequence[LoRARequest | None],
        use_tqdm: UseTqdm,
        total: int,
    ) -> list[Any]:
        async def work(adapters: CallAdapters, advance: Advance) -> None:
            async with adapters.loaded(loras):
                await call.run(order, advance)

        if self.is_sleeping():  # a server would hold the request, but who would wake this?
            raise MoesaicError("The model is asleep. Call wake_up() first.")
        try:
            with progress(use_tqdm, total) as advance:
                self._background.call(work(self._adapters, advance))
        except InputError as error:
            error.outputs = list(map(call.outputs.get, range(len(order))))
            raise
        return [call.outputs[index] for index in range(len(order))]

    def _change(self, action: Callable[[ControlPlane], Awaitable[T]]) -> T:
        service = self._service
        with blaming():
            return self._background.call(service.run(partial(action, service.router.control)))
