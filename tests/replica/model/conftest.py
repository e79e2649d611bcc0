from contextlib import suppress

import pytest
import torch

from replica.errors import StartupError
from replica.model.graph import check_device

torch.set_num_threads(1)  # test workers share the cores

DEVICES = ["cpu"]
with suppress(StartupError):
    check_device("cuda")
    DEVICES.append("cuda")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param
