"""A projection, by the fastest kernel that torch has for its device and its number of rows.

On a CPU, `F.linear` is not that. oneDNN with prepacked weights is twice as fast on a batch, but
takes as long to set up as a small matrix takes to read. And one row times a matrix is a weighted
sum of the matrix's rows, which `embedding_bag` computes at the speed of the cache.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

CACHE_BYTES = 64 * 2**20
"""A larger model waits for memory in any kernel, and is not worth holding in a second layout."""


class Linear:
    def __init__(self, weight: Tensor, model_bytes: int) -> None:
        self._weight, self._onednn, self._by_input = weight, None, None
        if weight.is_cpu and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32)  # typical rows
            self._onednn = torch.ops.mkldnn._linear_pointwise.default
            if model_bytes <= CACHE_BYTES:
                self._by_input = weight.T.contiguous()
                self._all, self._one_bag = torch.arange(weight.shape[1]), torch.tensor([0])

    def __call__(self, x: Tensor) -> Tensor:
        if self._onednn is None:
            return linear(x, self._weight)
        rows = x.shape[0]
        if rows == 1 and self._by_input is not None:
            bag = (self._by_input, self._all, self._one_bag)
            return torch.embedding_bag(*bag, per_sample_weights=x.view(-1))[0]
        if spare := kernel_rows(rows) - rows:
            x = pad(x, (0, 0, 0, spare))
        y: Tensor = self._onednn(x, self._weight, None, "none", [], "")
        return y[:rows] if spare else y


def kernel_rows(rows: int) -> int:
    """Round up to four significant bits: oneDNN compiles and keeps a kernel for each row count."""
    return rows + -rows % (1 << max(rows.bit_length() - 4, 0))
