"""Finding a scenario: one that ships with the lab, by name, or a file."""

from pathlib import Path

from gateway.config.document import load
from lab.errors import LabError
from lab.scenario.schema import SYNTHETIC, Scenario
from lab.scenario.variants import with_traces

SHIPPED = {
    path.stem: path for path in sorted((Path(__file__).parent.parent / "scenarios").glob("*.yaml"))
}


def find(name: str) -> Path:
    path = SHIPPED.get(name, Path(name))
    if not path.is_file():
        raise LabError(f"'{name}' is neither a file nor one of: {', '.join(SHIPPED)}")
    return path


def read(path: Path) -> Scenario:
    """The scenario in a file, with its traces looked for beside that file."""
    scenario = load(path, Scenario)
    return with_traces(
        scenario, lambda name: name if name == SYNTHETIC else str(path.parent / name)
    )
