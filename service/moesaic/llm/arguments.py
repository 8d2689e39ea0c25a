"""Reads the keyword arguments of `LLM` as the flags of `moesaic serve`, which are vLLM's."""

import json
from collections.abc import Mapping
from typing import Any

from moesaic.commands.launch.flag import Launch
from moesaic.commands.launch.line import read_launch
from moesaic.commands.launch.table import FLAGS
from moesaic.llm.inputs import blaming
from moesaic.llm.values import plain


def launch_of(arguments: Mapping[str, Any]) -> Launch:
    words = []
    for name, given in arguments.items():
        with blaming():
            value, flag = plain(name, given), name.replace("_", "-")
        if value in (None, "", [], {}):
            continue
        if isinstance(value, list) and flag in FLAGS and FLAGS[flag].takes == "many":
            words += [f"--{flag}", *map(_word, value)]
        else:
            words.append(f"--{flag}={_word(value)}")
    return read_launch(words)


def _word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
