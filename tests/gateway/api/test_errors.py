"""The manual names every refusal and every bound as the code has them."""

import re
from pathlib import Path

from gateway.api.errors import MEANINGS
from gateway.config.schema import Policy
from gateway.policy.reasons import Reason

DOCS = Path(__file__).parents[3] / "docs"


def test_every_reason_has_a_heading_with_its_status():
    entries = re.findall(r"^### (\w+)\n\n(\d+)\.", (DOCS / "clients.md").read_text(), re.MULTILINE)
    assert dict(entries) == {reason: str(MEANINGS[reason][0]) for reason in Reason}


def test_every_bound_is_listed_with_its_default():
    page = (DOCS / "operations.md").read_text()
    policy = Policy.model_validate({"pools": {"m": {"replicas": ["engine"]}}})
    for section in ("queue", "limits", "timeouts"):
        for name, value in getattr(policy, section).model_dump(mode="json").items():
            assert f"`{section}.{name}`: {value or 'none'} |" in page
