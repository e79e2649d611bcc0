"""`python -m gateway.reference`, in the root of a checkout, renews the generated files."""

from pathlib import Path

from gateway.reference.pages import generated

for path, content in generated(Path()).items():
    path.write_text(content, "utf-8")
