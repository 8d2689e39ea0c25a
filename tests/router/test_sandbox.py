"""Our short cuts must allow and refuse just what Jinja's own sandbox does."""

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moesaic.text.sandbox import Sandbox

PRELUDE = (
    "{% macro twice(x, y='-') %}{{ x }}{{ y }}{{ x }}{% endmacro %}"
    "{% set ns = namespace(n=1, _hidden=2, twice=twice) %}{% for each in [1, 2] %}{% set z = 1 %}"
)


def outcome(kind, expression):
    values = {"d": {"key": "v", "items": 1, "_own": 2, "pop": 3}, "s": " a{0.__class__} ", "l": [1]}
    try:
        return kind().from_string(PRELUDE + "{{ " + expression + " }}{% endfor %}").render(values)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "expression",
    [
        *("d.key", "d.none", "d.none.more", "d._own", "d.items()|list", "d.get('key')"),
        *("d['key']", "d['none']", "d['none'].more", "d['get']('key')", "d['clear']()", "d[l]"),
        *("d.pop('key')", "d.update({})", "d.clear()", "d.__class__", "d.__class__.__mro__"),
        *("s.strip()", "s.split(sep='a')", "s.format(1)", "s.format_map(d)", "s.__class__.x"),
        *("s.strip.__self__.x", "s.none", "l.append(1)", "l.index(1)", "ns.n", "ns._hidden.x"),
        *("ns.none", "ns.none.x", "ns._Namespace__attrs.x", "ns.twice(1)", "twice(1, y='+')"),
        *("range(3)|list", "range(10**6)", "namespace(a=1)", "namespace(1)"),
        *("twice(1, 2, 3)", "twice._func.x", "loop.first", "loop.index0", "loop._iterator.x"),
    ],
)
def test_an_expression_gives_what_jinja_gives(expression):
    assert outcome(Sandbox, expression) == outcome(ImmutableSandboxedEnvironment, expression)
