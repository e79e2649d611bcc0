import numpy as np
import pytest
import torch

from replica.errors import StartupError
from replica.model.graph import Program, check_device


def test_a_table_is_written_in_place_and_a_weight_outlives_its_file(device):
    table, out = torch.zeros(3, 2, device=device), torch.empty(3, 2, device=device)

    def record(op):
        rows = op("Gather", op.weight(torch.tensor([[1, 2], [3, 4]])), op.input("row", np.int64, 1))
        return op("Neg", op.store(table, op.input("slot", np.int64, 1, 1), rows))

    program = Program(record, device, threads=1)
    for row, slot in (0, 2), (1, 0):
        program.run({"row": np.array([row]), "slot": np.array([[slot]])}, out)
    assert table.tolist() == (-out).tolist() == [[3, 4], [0, 0], [1, 2]]


def test_it_says_when_it_has_nowhere_to_write_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(StartupError, match="TMPDIR"):
        Program(lambda op: op.weight(torch.ones(1)), "cpu", threads=1)


@pytest.mark.parametrize(("gpu", "provider"), [(True, "CPU"), (False, "CUDA")])
def test_cuda_is_refused_unless_both_libraries_have_it(gpu, provider, monkeypatch):
    providers = [f"{provider}ExecutionProvider"]
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpu)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: providers)
    with pytest.raises(StartupError, match="onnxruntime-gpu"):
        check_device("cuda")
