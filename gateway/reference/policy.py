"""The policy's JSON Schema, and the rows of its reference. Both come from pydantic's schema."""

import json
from collections.abc import Iterator
from typing import Any

from gateway.config.schema import Policy
from gateway.config.units import format_duration, format_size

type Node = dict[str, Any]

_NUMBER = r"(\d+\.?\d*|\.\d+)"
_VARIABLE = {"type": "string", "pattern": r"\$\{\w+(:-[^}]*)?\}"}
_UNITS: dict[str, list[Node]] = {
    "tidegate-duration": [
        {"type": "string", "pattern": rf"^( *{_NUMBER} *(ms|s|sec|m|min|h|d))+$"},
        {"const": 0},
    ],
    "tidegate-size": [
        {"type": "string", "pattern": rf"^{_NUMBER} *(([KkMmGg][Ii]?)?[Bb])?$"},
        {"type": "integer", "minimum": 1},
    ],
}
_NOTES = ("description", "default")
_KINDS = {
    "tidegate-duration": "duration",
    "tidegate-size": "size",
    "file-path": "file",
    "password": "secret",
    "string": "text",
    "boolean": "`true`, `false`",
}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def json_schema() -> str:
    """For the file as it is written, which may have variables wherever it has a scalar."""
    schema = _model_schema()
    for section in (schema, *schema["$defs"].values()):
        section["properties"] = {k: _as_written(v) for k, v in section["properties"].items()}
    schema |= {"title": "Tidegate policy", "patternProperties": {"^x-": {}}}
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(draft | schema, indent=2) + "\n"


def rows(section: str, without: str | None = None) -> Iterator[tuple[str, str, str, str]]:
    """Key, type, default and meaning, for a model and all that is nested in it, but for maps."""
    schema = _model_schema()
    models = schema["$defs"] | {"Policy": schema}

    def walk(model: Node, prefix: str) -> Iterator[tuple[str, str, str, str]]:
        for key, node in model["properties"].items():
            required = key in model.get("required", ())
            default = "required" if required else _shown(node.get("default"))
            yield f"`{prefix}{key}`", _kind(node), default, node["description"]
            for option in node.get("anyOf", [node]):
                if (name := option.get("$ref", "").rpartition("/")[2]) and name != without:
                    yield from walk(models[name], f"{prefix}{key}.")

    return walk(models[section], "")


def _model_schema() -> Node:
    """With defaults as a user would write them. A section's are those of its own keys."""
    schema = Policy.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for node in section["properties"].values():
            node.pop("title", None)
            node["description"] = " ".join(node["description"].split())
            default = node.pop("default", None)
            if default is not None and not isinstance(default, dict | list):
                unit = {"tidegate-duration": format_duration, "tidegate-size": format_size}
                write = unit.get(node.get("format", ""))
                node["default"] = write(default) if write else default
    return schema


def _as_written(node: Node) -> Node:
    notes = {key: node[key] for key in _NOTES if key in node}
    options: list[Node] = []
    for option in node.get("anyOf", [{k: v for k, v in node.items() if k not in notes}]):
        options += _UNITS.get(option.get("format", ""), [option])
        if words := option.get("enum"):
            any_case = ("".join(f"[{c}{c.upper()}]" for c in word) for word in words)
            options.append({"type": "string", "pattern": f"^({'|'.join(any_case)})$"})
    if any("$ref" not in o and o.get("type") not in ("object", "array", "null") for o in options):
        options.append(_VARIABLE)
    if {"const": "off", "type": "string"} in options:
        options.append({"type": "boolean"})  # which is what YAML 1.1 takes `off` for
    return notes | (options[0] if len(options) == 1 else {"anyOf": options})


def _kind(node: Node) -> str:
    if options := node.get("anyOf"):
        return ", ".join(_kind(option) for option in options if option.get("type") != "null")
    if "$ref" in node:
        return "section"
    if words := node.get("enum") or ([node["const"]] if "const" in node else None):
        return ", ".join(f"`{word}`" for word in words)
    if node["type"] == "array":
        return f"list of {_kind(node['items'])}"
    if node["type"] == "object":
        return f"map to {_kind(node['additionalProperties'])}"
    kind: str = node.get("format") or node["type"]
    bounds = (f"{sign} {node[key]:g}" for key, sign in _BOUNDS.items() if key in node)
    return f"{_KINDS.get(kind, kind)} {', '.join(bounds)}".strip()


def _shown(default: object) -> str:
    if default is None:
        return ""
    return (
        f"`{default:g}`"
        if isinstance(default, float)
        else f"`{json.dumps(default).strip(chr(34))}`"
    )
