"""The generated files are current, and the schema agrees with the gateway about real files."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from gateway.config.document import DocumentError, load
from gateway.config.schema import Policy
from gateway.reference.pages import generated
from gateway.reference.policy import json_schema
from gateway.telemetry.access_log import Record

ROOT = Path(__file__).parents[2]
EXAMPLES = [ROOT / f"config/examples/{name}.yaml" for name in ("chat", "agents", "batch")]
POOLS = "pools: {m: {replicas: [http://127.0.0.1:1]}}\n"
SCHEMA = json.loads(json_schema())


def test_generated_files_are_current():
    for path, content in generated(ROOT).items():
        assert path.read_text("utf-8") == content, "run `python -m gateway.reference`"


def test_every_log_field_is_documented():
    page = (ROOT / "docs/metrics.md").read_text("utf-8")
    assert [name for name in Record.__struct_fields__ if f"| `{name}` |" not in page] == []


def verdicts(text, tmp_path, monkeypatch):
    """Whether the gateway accepts it, and whether an editor does."""
    for number, name in enumerate(re.findall(r"\$\{(\w+)", text), 1):
        monkeypatch.setenv(name, str(number))
    (path := tmp_path / "policy.yaml").write_text(text, "utf-8")
    try:
        accepted = bool(load(path, Policy))
    except DocumentError:
        accepted = False
    return accepted, Draft202012Validator(SCHEMA).is_valid(yaml.safe_load(text))


def test_the_examples_are_valid(tmp_path, monkeypatch):
    Draft202012Validator.check_schema(SCHEMA)
    texts = [path.read_text("utf-8") for path in (*EXAMPLES, ROOT / "config/lab.yaml")]
    texts += re.findall("```yaml\n(.*?)```", (ROOT / "docs/policy.md").read_text("utf-8"), re.S)
    assert [verdicts(text, tmp_path, monkeypatch) for text in texts] == [(True, True)] * 5


@pytest.mark.parametrize(
    ("line", "valid"),
    [
        ("defaults: {max_wait: 1m30s, coalesce: {grace: 0}}", True),
        ("defaults: {coalesce: off, slo: {ttft: '${T}s'}}", True),
        ("queue: {max_bytes: 1.5GiB, max_requests: '${N}'}", True),
        ("queue: {max_bytes: 4096}", True),
        ("defaults: {priority: High, late: DROP, coalesce: Off}", True),
        ("mode: Observe", True),
        ("x-anything: {a: 1}", True),
        ("defaults: {max_wait: 40}", False),
        ("defaults: {priority: urgent}", False),
        ("defaults: {reserve: 1}", False),
        ("queue: {max_bytes: lots}", False),
        ("queue: {max_request: 5}", False),
    ],
)
def test_editor_and_gateway_agree(line, valid, tmp_path, monkeypatch):
    assert verdicts(POOLS + line, tmp_path, monkeypatch) == (valid, valid)
