"""A policy file, however it was saved, means what it says or gets a message naming its line."""

import pytest

from gateway.config.document import DocumentError, load
from gateway.config.schema import Policy
from gateway.config.tenants import hash_key

POOL = "pools:\n  m:\n    replicas: [http://127.0.0.1:9001]\n"
SAMPLE = f"""{POOL}\
    max_concurrency: ${{CAP}}
x-shared: &shared
  slo: {{ttft: 1.5s, tpot: 40ms}}
  weight: 2
defaults:
  limits: {{concurrency: 4}}
  coalesce: {{grace: 1m30s}}
queue: {{max_bytes: 1.5MiB, max_requests: "${{UNSET:-7}}"}}
tenants:
  no:  # Norway
    <<: *shared
    weight: 3
    keys: [007]
    coalesce: off
  é:
    keys: ["$${{literal}}"]
    slo: {{ttft: 1500ms}}
    limits: {{queued: 0}}
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("CAP", "32")

    def read(content):
        file = tmp_path / "policy.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(file, Policy)

    return read


def test_a_policy_means_what_it_says(read):
    policy = read(SAMPLE)
    no, other = policy.effective["no"], policy.effective["é"]
    assert (policy.pools["m"].max_concurrency, policy.queue.max_requests) == (32, 7)
    assert policy.queue.max_bytes == 1_572_864
    assert (no.weight, no.coalesce, no.slo.ttft, no.slo.tpot) == (3, "off", 1.5, 0.04)
    assert (other.slo.ttft, other.coalesce.grace, other.coalesce.replay) == (1.5, 90, 600)
    assert (other.limits.concurrency, other.limits.queued) == (4, 0)
    assert [policy.tenant_by_key.get(hash_key(key)) for key in ("007", "${literal}")] == ["no", "é"]


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        f"---\n{SAMPLE}...\n".replace("\n", "  \n").encode(),
        SAMPLE.rstrip().encode(),
    ],
    ids=["CRLF", "BOM", "UTF-16", "markers and trailing spaces", "no last newline"],
)
def test_how_it_was_saved_makes_no_difference(read, saved):
    assert read(saved) == read(SAMPLE)


@pytest.mark.parametrize(
    ("rest", "line", "complaint"),
    [
        ("    max_concurency: 3\n", 4, "did you mean `max_concurrency`"),
        ("defaults:\n  keys: [k]\n", 5, "the keys here are priority, "),
        ("defaults:\n  coalesce: {grase: 1s}\n", 5, "did you mean `grace`"),
        ("tenants:\n  a:\n    keys: [k]\n    priorty: low\n", 7, "did you mean `priority`"),
        ("    replicas: [other]\n", 4, "already set on line 3"),
        ("    max_concurrency: many\n", 4, "pools.m.max_concurrency"),
        ("    max_concurrency: 0\n", 4, "greater than 0"),
        ("    api_key: ${UNSET}\n", 4, "UNSET is not set"),
        ("    api_key: !env KEY\n", 4, "tags are not supported"),
        ("mode:\xa0observe\nqueue: {}\n", 4, "no-break space"),
        ("    fallback: m\n", 4, "another pool"),
        ("\tapi_key: k\n", 4, "tab"),
        ("tenants:\n  a: {keys: [${CAP}]}\n", 5, "in quotes"),
        ("tenants:\n  a: {keys: [k]}\n  b: {keys: [k]}\n", 5, "shares a key with `b`"),
        ("tenants:\n  a: {priority: low}\n", 5, "needs `keys`"),
        ("tenants:\n", 4, "should be a mapping"),
        ("defaults: {max_wait: 40}\n", 4, "with its unit"),
        ("defaults: {priority: urgent}\n", 4, "'high', 'normal' or 'low'"),
        ("defaults: {weight: nan}\n", 4, "finite"),
        (f"queue: {{max_bytes: {'9' * 400}}}\n", 4, "should be a size"),
        ("listen: 0.0.0.0:8080\n", 4, "anonymous: true"),
        ("admin: {listen: '0.0.0.0:8081'}\n", 4, "admin.token"),
        ("x-loop: &a {<<: *a}\nqueue: *a\n", 4, "nested"),
        ("# caf\udce9\n", 4, "not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, rest, line, complaint):
    with pytest.raises(DocumentError, match=rf"policy\.yaml:{line}: ") as raised:
        read((POOL + rest).encode(errors="surrogateescape"))
    assert complaint in str(raised.value)


@pytest.mark.parametrize(
    "rest",
    [
        "    api_key: SECRET with spaces\n",
        "redis: {url: 'http://:SECRET@host'}\n",
        "tenants: {a: {keys: SECRET}}\n",
        "tenants: {a: {keys: ['sha256:SECRET']}}\n",
        "  n: {replicas: ['http://user:SECRET@host']}\n",
        "    api_key: *SECRET\n",
        '    ca: "C:\\UFFFFFFFF\\SECRET"\n',
    ],
)
def test_a_complaint_quotes_no_value(read, rest):
    with pytest.raises(DocumentError) as raised:
        read(POOL + rest)
    assert "SECRET" not in str(raised.value)
