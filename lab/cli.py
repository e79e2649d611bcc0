"""The entry point of `tidegate-lab`. It imports nothing that the `lab` extra brings."""

from importlib.util import find_spec

EXTRA = ("matplotlib", "jinja2", "psutil")


def main() -> None:
    if missing := [package for package in EXTRA if not find_spec(package)]:
        raise SystemExit(
            f"tidegate-lab needs {missing[0]}: install the extra with `pip install 'tidegate[lab]'`"
        )
    from lab.commands import dispatch

    dispatch()
