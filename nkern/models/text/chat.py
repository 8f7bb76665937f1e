"""Chat templates, which are other people's Jinja and so run in its sandbox."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

Messages = Sequence[Mapping[str, Any]]


class Template:
    def __init__(self, text: str, special_tokens: Mapping[str, str], name: str) -> None:
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError as error:
            raise ImportError(f"the chat template of {name} needs a package: pip install jinja2") from error
        self._special_tokens, self._name = special_tokens, name
        # Templates are written for what transformers gives them.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals.update(raise_exception=_raise, strftime_now=time.strftime)
        # That tag only marks what a model is trained on.
        text = re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", text)
        try:
            self._template = environment.from_string(text)
        except Exception as error:
            raise self._failure(error) from None

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **self._special_tokens, **variables}
        try:
            return self._template.render(given, messages=messages)
        except Exception as error:  # A template's expressions can raise anything.
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> ValueError:
        return ValueError(f"the chat template of {self._name} failed with {type(error).__name__}: {error}")


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
