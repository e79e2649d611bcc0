"""Reads a YAML file into a pydantic model; every complaint names the file and the line.

Scalars stay text until the model says what they are. That is what lets a tenant be called `no`,
a key be `007`, and a number come from `${AN_ENVIRONMENT_VARIABLE}`. Complaints never quote a
value, which may be a secret.
"""

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

MAX_BYTES = 16 * 2**20
MAX_VALUES = 1_000_000  # once aliases are expanded
MAX_DEPTH = 32

_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()  # comes with text pasted from a web page
_VARIABLE = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]*))?\}")

type Place = tuple[str | int, ...]


class Section(BaseModel):
    """A part of a document: immutable, and intolerant of keys it does not know."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class DocumentError(Exception):
    """A file cannot be used. The message is meant for the person who wrote it."""


class MisplacedError(ValueError):
    """Raised by a model's validator to blame a place below that model."""

    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(problem)
        self.place = place


def load[M: BaseModel](path: Path, model: type[M]) -> M:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DocumentError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise DocumentError(f"{path}: the file is larger than {MAX_BYTES // 2**20} MiB")
    try:
        return _validate(path, content, model)
    except DocumentError as error:
        if (at := content.find(_NO_BREAK_SPACE)) < 0:
            raise
        line = content.count(b"\n", 0, at) + 1
        raise DocumentError(
            f"{error}\n{path}:{line}: a no-break space is no space to YAML"
        ) from None


def _validate[M: BaseModel](path: Path, content: bytes, model: type[M]) -> M:
    reader = _Reader(path)
    data = reader.value(_compose(path, content), ())
    try:
        return model.model_validate({} if data is None else data)
    except ValidationError as error:
        complaints = dict.fromkeys(reader.explain(detail, model) for detail in error.errors())
        raise DocumentError("\n".join(complaints)) from None


def _compose(path: Path, content: bytes) -> yaml.Node | None:
    try:
        node: yaml.Node | None = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here: use spaces"
        elif "undefined" in problem:  # PyYAML quotes the name, which may be a secret
            problem = "no such anchor or tag: put a value that starts with * or ! in quotes"
        elif "flow" in problem and "'{'" in problem:
            problem += ' (inside [ ] or { }, put "${NAME}" in quotes)'
        raise DocumentError(f"{path}:{line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise DocumentError(f"{path}:{line}: not UTF-8 text ({error.reason})") from None
    except ValueError, OverflowError:
        raise DocumentError(f"{path}: a \\U escape names no character: use single quotes") from None
    except RecursionError:
        raise DocumentError(f"{path}: nested more than {MAX_DEPTH} levels deep") from None
    return node


class _Reader:
    """Turns YAML nodes into plain data, and remembers on which line each place was."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[Place, int] = {(): 1}
        self._values = 0

    def value(self, node: yaml.Node | None, place: Place) -> object:
        if node is None or node.tag.endswith(":null"):
            return None
        self._count(node, len(place))
        if node.tag.startswith("!"):  # `!env NAME` must not become the key NAME
            raise self._error(node, "YAML tags are not supported: use ${NAME}, or quotes")
        if isinstance(node, yaml.ScalarNode):
            return _VARIABLE.sub(lambda match: self._variable(match, node), node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self._child(item, item, (*place, i)) for i, item in enumerate(node.value)]
        return {
            name: self._child(key, item, (*place, name))
            for name, (key, item) in self._entries(node, len(place)).items()
            if place or not name.startswith("x-")  # a home for anchors, as in Compose files
        }

    def explain(self, detail: ErrorDetails, model: type[BaseModel]) -> str:
        cause = detail.get("ctx", {}).get("error")
        wanted = detail["loc"] + (cause.place if isinstance(cause, MisplacedError) else ())
        place: Place = ()
        for step in wanted:  # pydantic's path also names union members, which no file has
            if (*place, step) in self._lines:
                place = (*place, step)
        problem = str(cause) if cause else detail["msg"].removeprefix("Input ")
        if detail["type"] == "missing":
            problem = f"`{wanted[-1]}` is required"
        elif detail["type"] == "extra_forbidden":
            names = [n for m in _models_at(model, place[:-1]) for n in _fields(m)]
            problem = f"unknown key; the keys here are {', '.join(dict.fromkeys(names))}"
            if nearest := difflib.get_close_matches(str(place[-1]), names, n=1):
                problem = f"unknown key; did you mean `{nearest[0]}`?"
        elif detail["type"] in ("model_type", "dict_type"):
            problem = "should be a mapping of `key: value` lines"
        elif detail["type"] in ("tuple_type", "list_type"):
            problem = "should be a list, such as [a, b]"
        where = f"{'.'.join(map(str, place))}: " if place else ""
        return f"{self._path}:{self._lines[place]}: {where}{problem}"

    def _child(self, marker: yaml.Node, node: yaml.Node, place: Place) -> object:
        self._lines[place] = marker.start_mark.line + 1
        return self.value(node, place)

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "only a mapping can be merged with `<<`")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, item in node.value:
            self._count(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key should be a plain name")
            if key.tag.endswith(":merge"):
                for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    merged = self._entries(source, depth + 1) | merged
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise self._error(key, f"`{key.value}` is already set on line {first}")
            else:
                own[key.value] = (key, item)
        return merged | own

    def _variable(self, match: re.Match[str], node: yaml.Node) -> str:
        name, default = match.groups()
        if name is None:
            return "${"
        value = os.environ.get(name) or default
        if value is None:
            raise self._error(node, f"the environment variable {name} is not set, or is empty")
        return value

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise self._error(node, f"nested more than {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES:
            raise self._error(node, f"more than {MAX_VALUES:,} values once aliases are expanded")

    def _error(self, node: yaml.Node, problem: str) -> DocumentError:
        return DocumentError(f"{self._path}:{node.start_mark.line + 1}: {problem}")


def _fields(model: type[BaseModel]) -> dict[str, object]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _models_at(root: type[BaseModel], place: Place) -> list[type[BaseModel]]:
    """The models that may describe a place. A step that is no field is a name or an index."""
    models = [root]
    for step in place:
        inner = [m for model in models for m in _models_in(_fields(model).get(str(step)))]
        models = inner or models
    return models
