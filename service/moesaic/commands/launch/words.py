"""Reads a command line and a --config file into each flag's value, in all of vLLM's spellings."""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from moesaic.commands.launch.flag import Launch
from moesaic.commands.launch.table import ALIASES, FLAGS
from moesaic.commands.launch.values import json_object

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)  # -1 is a value
_REPEATABLE = ("admin-key", "api-key", "allowed-media-domains", "allowed-origins")
_SWITCH = TypeAdapter(bool)


def read_words(words: Sequence[str], launch: Launch) -> None:
    """Fill `launch.given`. A flag on the command line replaces the same one in the file."""
    line, file = _Source(launch), _Source(launch)
    if any(word.isspace() for word in words):
        launch.refuse("A blank word", "a blank after a backslash cuts off the lines that follow.")
    models = line.read_line([word for word in words if not word.isspace()])
    names = line.whole.get("served-model-name", [])
    if not models and len(names) > 1 and not line.whole.keys() & {"model", "config"}:
        models = [names.pop()]  # as in `--served-model-name mine ./folder`
    models += [line.whole.pop("model")] if "model" in line.whole else []
    for word in models[1:]:
        launch.refuse(word, f"is no flag and no flag's value, and the model is {models[0]}.")
    if (path := line.whole.pop("config", None)) is not None:
        try:
            for key, values in _read_config(Path(path).expanduser()):
                file.read_entry(key, values)
        except (OSError, ValueError, yaml.YAMLError) as error:
            launch.refuse(f"--config {path}", " ".join(str(error).split()))
    given = line.values() | ({"model": models[0]} if models else {})
    launch.given = {name: x for name, x in file.values().items() if name not in given} | given


class _Source:
    """The flags of one source: the command line, or the --config file."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.whole: dict[str, Any] = {}
        self._dotted: list[tuple[str, list[str], Any]] = []

    def read_line(self, words: Sequence[str]) -> list[str]:
        """Read a command line's flags, and return the words that belong to none."""
        left, loose = deque(words), list[str]()
        while left:
            word = left.popleft()
            if word == "--":
                return [*loose, *left]
            if not _FLAG.fullmatch(word):
                loose.append(word)
                continue
            spelling, equals, value = re.sub(r"^-O(?=[^=.])", "-O=", word).partition("=")
            values, name = [value] if equals else [], self._name(spelling)
            takes = _takes(name)
            while not equals and takes != "nothing" and left and not _is_flag(left[0]):
                values.append(left.popleft())
                if takes == "one":
                    break
            if name is not None:
                self._put(spelling, name, values)
        return loose

    def read_entry(self, key: str, values: list[str]) -> None:
        if (name := self._name(spelling := f"--{key.lstrip('-')}")) == "config":
            self._launch.refuse(spelling, "cannot be in a --config file.")
        elif name is not None:
            self._put(spelling, name, values)

    def values(self) -> dict[str, Any]:
        values = dict(self.whole)
        for name, keys, value in self._dotted:
            try:
                outer = inner = json_object(values.get(name, "{}"))
                for key in keys[:-1]:
                    inner[key] = json_object(inner.get(key, {}))
                    inner = inner[key]
            except ValueError as error:
                self._launch.refuse(f"--{name}", str(error))
                continue
            if (key := keys[-1]).endswith("+"):
                before = inner.get(key[:-1])
                inner[key[:-1]] = (before if isinstance(before, list) else []) + value.split(",")
            else:
                inner[key] = _json_or_text(value)
            values[name] = json.dumps(outer)
        return values

    def _name(self, spelling: str) -> str | None:
        """Return the long name, with any `no-` and dotted keys. Its start is enough if unique."""
        head, dot, keys = spelling.partition(".")
        head = head.replace("_", "-")
        known = [head] if head in _SPELLINGS else [x for x in _SPELLINGS if x.startswith(head)]
        if len(known) == 1:
            return _SPELLINGS[known[0]] + dot + keys
        if known and head.startswith("--"):
            self._launch.refuse(spelling, f"could mean {' or '.join(sorted(known)[:4])}.")
        else:
            [nearest] = get_close_matches(head, _SPELLINGS, n=1, cutoff=0)
            self._launch.refuse(spelling, f"no such flag. The nearest is {nearest}.")
        return None

    def _put(self, spelling: str, name: str, values: list[str]) -> None:
        takes = _takes(name)
        if takes == "nothing":
            try:
                on = _SWITCH.validate_python(" ".join(values) or "true")
            except ValueError:
                return self._launch.refuse(spelling, "is on or off, and takes no other value.")
            if on or name in FLAGS:  # `no-enforce-eager: false` says nothing
                self._set(name.removeprefix("no-"), on and name in FLAGS)
        elif not values and name != "hf-token":
            self._launch.refuse(spelling, "needs a value.")
        elif takes == "many":
            self._set(name, self.whole.get(name, []) * (name in _REPEATABLE) + values)
        elif len(values) > 1:
            self._launch.refuse(spelling, "takes one value, and not a list.")
        elif "." in name:
            name, *keys = name.split(".")
            if name in FLAGS and FLAGS[name].takes == "one":
                self._dotted.append((name, keys, values[0]))
            else:
                self._launch.refuse(spelling, f"--{name} takes no JSON, so it has no keys.")
        else:
            self._set(name, "".join(values))

    def _set(self, name: str, value: Any) -> None:
        self.whole.pop(name, None)  # of two flags for one setting, the later wins
        self.whole[name] = value


_SPELLINGS = (
    {f"--{name}": name for name in (*FLAGS, "config")}
    | {f"--no-{name}": f"no-{name}" for name, flag in FLAGS.items() if flag.takes == "nothing"}
    | ALIASES
)


def _is_flag(word: str) -> bool:
    return word == "--" or bool(_FLAG.fullmatch(word))


def _takes(name: str | None) -> str:
    if name is None:
        return "many"  # an unknown flag's values are no second fault
    flag = FLAGS.get(name.removeprefix("no-"))
    return flag.takes if flag else "one"


def _json_or_text(text: str) -> Any:
    """Read a value as JSON if it is that, or Python's True or False. Else keep the text."""
    with suppress(ValueError):
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    return text


def _read_config(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield a YAML file's keys and values as typed. YAML would make 83 of 0123, 3.1 of 3.10."""
    with path.open("rb") as file:
        loader = yaml.SafeLoader(file)
        root = loader.get_single_node()
    if root is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("must have a line such as `port: 8000` for each flag.")
    loader.flatten_mapping(root)

    def text(node: yaml.Node) -> str:
        if isinstance(node, yaml.ScalarNode):
            return str(node.value)
        return json.dumps(loader.construct_object(node, deep=True), default=str)

    for key, value in root.value:
        nodes = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if values := [text(node) for node in nodes if not node.tag.endswith(":null")]:
            yield text(key), values
        elif text(key).replace("_", "-").lstrip("-") in ("admin-key", "api-key", "ssl-certfile"):
            raise ValueError(f"{text(key)} is empty. Give it a value, or leave it out.")
