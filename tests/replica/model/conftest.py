import pytest
import torch

torch.set_num_threads(1)  # test workers share the cores


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param
