import os
import pickle
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
import torch

from lab.bench.engine import TRANSFORMERS_PYTHON

torch.set_num_threads(1)  # test workers share the cores


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def transformers():
    """Calls a function of reference.py, by its name."""
    if not TRANSFORMERS_PYTHON.exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("transformers is not installed: run `make test`")
    argv = [TRANSFORMERS_PYTHON, "-P", Path(__file__).with_name("reference.py")]
    with Popen(argv, stdin=PIPE, stdout=PIPE) as child:

        def call(name, *arguments, **options):
            pickle.dump((name, arguments, options), child.stdin)
            child.stdin.flush()
            return pickle.load(child.stdout)

        yield call
