import pytest
import torch

from replica.model.linear import Linear, kernel_rows


@pytest.mark.parametrize("model_bytes", [0, 2**40])
@pytest.mark.parametrize("rows", [1, 2, 17])
@pytest.mark.parametrize("size", [(260, 256), (33, 7)], ids=str)
def test_every_kernel_gives_the_same_product(device, size, rows, model_bytes):
    random = torch.Generator().manual_seed(0)
    weight, x = torch.randn(size, generator=random), torch.randn(rows, size[1], generator=random)
    product = Linear(weight.to(device), model_bytes)(x.to(device)).cpu()
    torch.testing.assert_close(product, x @ weight.T, rtol=0, atol=1e-3)


def test_steps_of_every_size_share_few_kernels_and_little_padding():
    assert len({kernel_rows(rows) for rows in range(1, 513)}) == 56
    assert all(rows <= kernel_rows(rows) < rows * 1.125 for rows in range(1, 4097))
