"""The entry point of `tidegate-lab`. It checks for the `lab` extra before it imports any of it."""

from importlib.util import find_spec

lazy from lab.commands import dispatch

EXTRA = ("matplotlib", "jinja2", "psutil")


def main() -> None:
    if missing := [package for package in EXTRA if not find_spec(package)]:
        raise SystemExit(
            f"tidegate-lab needs {missing[0]}: install the extra with `pip install 'tidegate[lab]'`"
        )
    dispatch()
