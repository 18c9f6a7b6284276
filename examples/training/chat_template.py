"""Renders a checkpoint's chat template with the filters and variables that `transformers` has."""

import datetime
import functools
import json
from typing import Any

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

Messages = list[dict[str, Any]]


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks a reply, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _raise, "strftime_now": datetime.datetime.now().strftime}
    return environment.from_string(template, helpers)


def render(template: str, messages: Messages, **variables: Any) -> str:
    defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
    try:
        return _compiled(template).render(defaults | variables, messages=messages)
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template says: {error}") from None
