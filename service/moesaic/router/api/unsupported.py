"""The top-level fields of OpenAI's, Anthropic's and vLLM's APIs that we do not act on.

A route that declares one of these does act on it.
"""

from moesaic.router.api.models import Lack

# Labels, and what never changes the answer.
HINTS = frozenset(
    (
        # OpenAI
        *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"),
        *("verbosity", "stream_options", "max_tool_calls", "access_programs", "storage_routing"),
        *("background_options", "image", "context_management"),
        # Anthropic
        *("betas", "billing_policy", "diagnostics", "fallbacks", "fallback_credit_token"),
        *("inference_geo", "server_timeout_minutes", "speed", "user_profile_id", "workspace_id"),
        # vLLM
        *("guided_decoding_backend", "stream_interval", "return_mm_kwargs", "return_token_offsets"),
    )
)

LEAVE_OUT = "leave it out"
OWN_TOOLS = "no tool runs here, so run it in the client and offer it as a function in tools"
NO_FILES = "no files are stored or read here, so send the text, or an image as a URL or base64"
SCHEMA_OUTSIDE_FORMAT = dict.fromkeys(("schema", "json_schema"), Lack("put it under format"))

# The types of OpenAI's and vLLM's parts that no model here reads.
OTHER_MEDIA: dict[str | tuple[str, ...], str] = {
    ("file", "input_file"): NO_FILES,
    ("audio", "input_audio"): "send its transcript as text",
    ("video", "input_video"): "send some of its frames as images",
    ("image_embeds", "prompt_embeds"): "send the image or the text itself",
}

LACKING = {
    # OpenAI
    "audio": Lack("replies are text, so leave it out"),
    "modalities": Lack("replies are text, so leave it out", ["text"]),
    "functions": Lack("use tools", []),
    "function_call": Lack("use tool_choice", "none", "auto"),
    "moderation": Lack("moderate in a gateway, and leave it out"),
    "web_search_options": Lack(OWN_TOOLS),
    "suffix": Lack("write the model's fill-in-the-middle tokens into the prompt", ""),
    "background": Lack("use stream, or wait for the reply", False),
    **dict.fromkeys(
        ("previous_response_id", "conversation"),
        Lack("send the history as input", because="nothing is stored here"),
    ),
    # Anthropic
    "compaction": Lack("ask the model for a summary in a message"),
    "container": Lack(OWN_TOOLS),
    "mcp_servers": Lack(OWN_TOOLS, []),
    "resumption": Lack("send the request again instead", {"type": "disabled"}, {"type": "enabled"}),
    "thread": Lack("nothing is stored here, so send the whole history", {"type": "create"}),
    # vLLM
    "add_special_tokens": Lack("a chat's template adds its own", False),
    "chat_template": Lack("start the server with --chat-template"),
    "documents": Lack("put them in a message, or in chat_template_kwargs", []),
    "ec_transfer_params": Lack("each shard encodes its own images, so leave it out", {}),
    "kv_transfer_params": Lack("the server moves pages itself, so leave it out", {}),
    "enable_response_messages": Lack(LEAVE_OUT, False),
    "guided_whitespace_pattern": Lack(LEAVE_OUT),
    "length_penalty": Lack("there is no beam search, so leave it out", 1),
    "use_beam_search": Lack("use n, and compare the choices' logprobs", False),
    "logits_processors": Lack("use logit_bias, bad_words or structured_outputs", []),
    "logprob_token_ids": Lack("use top_logprobs"),
    "media_io_kwargs": Lack(LEAVE_OUT, {}),
    "previous_input_messages": Lack("send them as input", []),
    "prompt_embeds": Lack("send text or token ids as the prompt"),
    "repetition_detection": Lack("use repetition_penalty or max_tokens"),
    "return_prompt_text": Lack("use return_token_ids and /detokenize", False),
    "return_tokens_as_token_ids": Lack("use return_token_ids", False),
    "spaces_between_special_tokens": Lack(LEAVE_OUT, True),
    "structural_tag": Lack("use strict tools, or structured_outputs.grammar"),
    "truncation_side": Lack("cut the prompt's end in the client", "left"),
    "vllm_xargs": Lack("there are no plug-ins to read it, so leave it out", {}),
    "watermarking": Lack(LEAVE_OUT, False),
    # Other servers' names for what every route has
    "repeat_penalty": Lack("use repetition_penalty", 1),
    "thinking_budget": Lack("use thinking_token_budget"),
    **dict.fromkeys(("grammar", "ebnf"), Lack("use structured_outputs.grammar", "")),
    "json_schema": Lack("use structured_outputs.json"),
    "regex": Lack("use structured_outputs.regex"),
    # What only some routes have
    **dict.fromkeys(("n", "best_of"), Lack("use n on /v1/chat/completions", 1)),
    **dict.fromkeys(("logprobs", "top_logprobs"), Lack("use /v1/chat/completions", False)),
    **dict.fromkeys(
        ("echo", "return_token_ids", "return_routed_experts"),
        Lack("use /v1/chat/completions", False),
    ),
    **dict.fromkeys(
        ("prompt_logprobs", "add_generation_prompt", "continue_final_message"),
        Lack("use /v1/chat/completions"),
    ),
    "routed_experts_prompt_start": Lack("use /v1/chat/completions", 0),
    "include_reasoning": Lack("use /v1/chat/completions", True),
    "parallel_tool_calls": Lack("use /v1/chat/completions", True),
    "tools": Lack("use /v1/chat/completions", []),
    "tool_choice": Lack("use /v1/chat/completions", "none", "auto"),
    "reasoning_effort": Lack("use /v1/chat/completions", "none"),
    **dict.fromkeys(("enable_thinking", "thinking", "reasoning"), Lack("use /v1/chat/completions")),
    **dict.fromkeys(("min_pixels", "max_pixels"), Lack("use /v1/chat/completions")),
    **dict.fromkeys(
        ("chat_template_kwargs", "mm_processor_kwargs"), Lack("use /v1/chat/completions", {})
    ),
    "include": Lack("use /v1/responses", []),
    "truncation": Lack("use truncate_prompt_tokens", "disabled"),
}

_SYNONYMS = {
    "prompt": ("messages", "input", "prompt"),
    "system": ("system", "instructions"),
    "limit": ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"),
    "stop": ("stop", "stop_sequences"),
    "format": ("response_format", "text", "output_config", "output_format"),
}


def lacking_with(**own_names: str) -> dict[str, Lack]:
    """Add the other APIs' names for five things, given what this route calls each."""
    return LACKING | {
        name: Lack(f"use {own_names[thing]}") for thing in _SYNONYMS for name in _SYNONYMS[thing]
    }
