"""Fills in what lies between `<!-- generated: NAME -->` and `<!-- end -->` in the docs."""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gateway.reference import policy
from gateway.telemetry.access_log import Record
from gateway.telemetry.ailments import Ailment
from gateway.telemetry.families import FAMILIES

PAGES = ("docs/policy.md", "docs/metrics.md", "docs/runbook.md")
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SETTING = ("Key", "Type", "Default", "Meaning")


def generated(root: Path) -> dict[Path, str]:
    """What each generated file of a checkout should hold."""
    files = {root / "config/policy.schema.json": policy.json_schema()}
    for path in (root / page for page in PAGES):
        files[path] = _BLOCK.sub(
            lambda block: f"{block[1]}{_BLOCKS[block[2]]()}\n{block[3]}", path.read_text("utf-8")
        )
    return files


def _table(heads: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in (heads, *rows))
    return "\n".join([head, "|---" * len(heads) + "|", *body])


def _metrics() -> Iterator[tuple[str, ...]]:
    for family in FAMILIES.values():
        yield f"`{family.name}`", family.kind, ", ".join(family.labels), family.help


def _log_fields() -> Iterator[tuple[str, ...]]:
    """Each field with the docstring below it."""
    [record] = ast.parse(inspect.getsource(Record)).body
    for pair in itertools.pairwise(ast.iter_child_nodes(record)):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(meaning))):
                yield f"`{name}`", " ".join(meaning.split())


def _entries() -> Iterator[str]:
    for ailment in Ailment:
        severity, title, signs, advice = ailment.value
        alert = "Tidegate" + ailment.name.title().replace("_", "")
        yield f"### {ailment.name.lower()}"
        for paragraph in (f"**{title}** ({severity}; alert `{alert}`). {signs}", advice):
            yield textwrap.fill(paragraph, 100, break_long_words=False, break_on_hyphens=False)


_BLOCKS: dict[str, Callable[[], str]] = {
    "gateway": lambda: _table(_SETTING, policy.rows("Policy", without="TenantSettings")),
    "pool": lambda: _table(_SETTING, policy.rows("Pool")),
    "tenant": lambda: _table(_SETTING, policy.rows("Tenant")),
    "metrics": lambda: _table(("Metric", "Type", "Labels", "Meaning"), _metrics()),
    "log": lambda: _table(("Field", "Meaning"), _log_fields()),
    "findings": lambda: "\n\n".join(_entries()),
}
