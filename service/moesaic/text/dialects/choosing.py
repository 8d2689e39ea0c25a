"""Finds a model's dialect, from its chat template."""

import re
from collections.abc import Sequence

from moesaic.text.calls.format import CallSyntax, ToolFormat
from moesaic.text.calls.layout import Layout, Tagged
from moesaic.text.calls.reasoning import THINK
from moesaic.text.dialects import gemma, glm, harmony, minimax, mistral
from moesaic.text.dialects.deepseek import SEPARATOR, DeepSeekV3, DeepSeekV31
from moesaic.text.dialects.dsml import Dsml, DsmlV4
from moesaic.text.dialects.json_calls import Granite, Hermes, Llama3
from moesaic.text.dialects.kimi import KimiK2
from moesaic.text.dialects.qwen_xml import Nemotron3, Qwen3Coder
from moesaic.text.tokenizer import DSML

_HARMONY = harmony.START, harmony.CHANNEL, harmony.MESSAGE
# Each format's name, and all that its templates hold. The first that is found wins.
_FORMATS: tuple[tuple[str, tuple[str, ...], CallSyntax], ...] = (
    ("openai", _HARMONY, harmony.Harmony()),
    ("deepseek_v32", (DSML, "function_calls"), Dsml()),
    ("deepseek_v4", (DSML, "tool_calls>"), DsmlV4()),
    ("deepseek_v3", (SEPARATOR, "```json"), DeepSeekV3()),
    ("deepseek_v31", (SEPARATOR,), DeepSeekV31()),
    ("kimi_k2", ("<|im_system|>tool_declare",), KimiK2()),
    ("gemma4", (gemma.OPENER,), gemma.Gemma4()),
    ("glm47", (glm.END_KEY + glm.VALUE,), glm.Glm47()),
    ("glm45", (glm.KEY,), glm.Glm45()),
    ("minimax_m2", (minimax.CALLS,), minimax.MiniMaxM2()),
    ("mistral", (mistral.CALLS, mistral.ARGUMENTS), mistral.Mistral()),
    ("mistral", (mistral.CALLS,), mistral.MistralList()),
    ("qwen3_coder", ("<function=", "truncate_history_thinking"), Nemotron3()),
    ("qwen3_coder", ("<function=",), Qwen3Coder()),
    ("granite", ("<|tool_call|>",), Granite()),
    ("hermes", ("<tool_call>",), Hermes()),
    ("llama3_json", ("ipython",), Llama3()),
)
_GLM = {"glm45", "glm47"}  # vLLM takes either name for both


def lists_tools(template: str) -> bool:
    return re.search(r"\{[{%][^}]*\btools\b", template) is not None


def is_harmony(template: str) -> bool:
    return all(sign in template for sign in _HARMONY)


def knows_tools(template: str) -> bool:
    """Whether a template renders calls and results. DeepSeek's do, but list no tools."""
    return lists_tools(template) or SEPARATOR in template


def choose_format(name: str, template: str) -> CallSyntax | None:
    """The format of this name, or for `auto` the template's. None if we cannot read that.

    Where a name has variants, the template picks among them.
    """
    if name == "auto" and not knows_tools(template) and not is_harmony(template):
        name = "hermes"  # which the router then asks for
    for own, signs, found in _FORMATS:
        is_meant = name in ("auto", own) or {name, own} == _GLM
        if is_meant and all(sign in template for sign in signs):
            return found
    return {own: each for own, _, each in _FORMATS}.get(name)


def choose_layout(name: str, templates: Sequence[str]) -> Layout:
    """Return the layout of a model's replies, given --tool-call-parser and its templates."""
    calls = next(filter(None, (choose_format(name, each) for each in templates)), None)
    if isinstance(calls, Layout):
        return calls
    assert calls is None or isinstance(calls, ToolFormat)
    known = (gemma.THINK, mistral.THINK, THINK)
    used = (tags for tags in known if any(tags.closer in each for each in templates))
    return Tagged(calls, next(used, None))
