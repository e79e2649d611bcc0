"""Records ONNX operators as they are called, and runs them all in one call to ONNX Runtime.

A TinyGPT step is over a hundred operations of a few microseconds each. Called one by one from
Python, they spend more time on being dispatched than on arithmetic.
The operators are specified at https://onnx.ai/onnx/operators/.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NewType

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from replica.errors import StartupError

Value = NewType("Value", str)
"""The name of a tensor that will exist when the graph runs."""

_OPSET = helper.make_opsetid("", 23)  # the first with attention, RoPE and RMSNorm
_PROVIDERS = {
    "cpu": ("CPUExecutionProvider", {}),
    "cuda": ("CUDAExecutionProvider", {"use_tf32": "0"}),  # TF32 keeps 10 of float32's 23 bits
}


class Graph:
    """Written to a folder, with each weight in a file: a protobuf could not exceed 2 GB."""

    def __init__(self, folder: Path) -> None:
        self.tables: list[tuple[Value, Value, Tensor]] = []  # before a run, after it, and where
        self._folder = folder
        self._proto = onnx.GraphProto(name="step")

    def __call__(self, operator: str, *inputs: Value | list[int], **attributes: Any) -> Value:
        result = Value(f"{operator}{len(self._proto.node)}")
        names = [self._integers(each) if isinstance(each, list) else each for each in inputs]
        self._proto.node.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def input(self, name: str, dtype: type[np.generic], *sizes: int | str) -> Value:
        """A size that is given as a name may differ from run to run."""
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._proto.input.append(helper.make_tensor_value_info(name, kind, sizes))
        return Value(name)

    def output(self, value: Value) -> Value:
        self._proto.output.append(helper.make_tensor_value_info(value, TensorProto.FLOAT, None))
        return value

    def weight(self, tensor: Tensor) -> Value:
        name = Value(f"weight{len(self._proto.initializer)}")
        (self._folder / name).write_bytes(tensor.float().contiguous().numpy().data)
        entry = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=tensor.shape)
        entry.data_location = TensorProto.EXTERNAL
        entry.external_data.add(key="location", value=name)
        self._proto.initializer.append(entry)
        return name

    def store(self, table: Tensor, indices: Value, rows: Value) -> Value:
        """Write rows into a table that lasts from run to run, and return the whole table.

        ScatterND copies its input only if its output is somewhere else, and here it never is.
        """
        before = self.input(f"table{len(self.tables)}", np.float32, *table.shape)
        after = self.output(self("ScatterND", before, indices, rows))
        self.tables.append((before, after, table))
        return after

    def save(self) -> Path:
        path = self._folder / "graph.onnx"
        onnx.save(helper.make_model_gen_version(self._proto, opset_imports=[_OPSET]), path)
        return path

    def _integers(self, integers: list[int]) -> Value:
        name = Value(f"integers{len(self._proto.initializer)}")
        self._proto.initializer.append(numpy_helper.from_array(np.array(integers, np.int64), name))
        return name


class Program:
    """What `record` does to a graph, ready to compute the value that it returns."""

    def __init__(self, record: Callable[[Graph], Value], device: str, threads: int) -> None:
        try:
            with TemporaryDirectory(prefix="tidegate-") as folder:
                graph = Graph(Path(folder))
                self._result = graph.output(record(graph))
                self._session = _load(graph.save(), device, threads)
        except OSError as error:
            raise StartupError(f"cannot write the model's weights to $TMPDIR: {error}") from None
        self._tables = graph.tables  # kept alive here, since the binding has only their addresses
        self._binding = self._session.io_binding()
        for before, after, table in self._tables:
            self._binding.bind_input(before, *_memory(table))
            self._binding.bind_output(after, *_memory(table))

    def run(self, inputs: Mapping[str, NDArray[Any]], out: Tensor) -> None:
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output(self._result, *_memory(out))
        self._session.run_with_iobinding(self._binding)


def check_device(device: str) -> None:
    provider, _ = _PROVIDERS[device]
    if device == "cuda" and not (
        torch.cuda.is_available() and provider in onnxruntime.get_available_providers()
    ):
        raise StartupError(
            "--device cuda needs a GPU, a CUDA build of torch, "
            "and onnxruntime-gpu in place of onnxruntime"
        )


def _load(path: Path, device: str, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    provider, settings = _PROVIDERS[device]
    session = onnxruntime.InferenceSession(path, options, [provider], [settings])
    if provider not in session.get_providers():  # it falls back to the CPU with only a warning
        raise StartupError(f"ONNX Runtime cannot use --device {device}")
    return session


def _memory(tensor: Tensor) -> tuple[str, int, int, torch.Size, int]:
    device = tensor.device
    return device.type, device.index or 0, TensorProto.FLOAT, tensor.shape, tensor.data_ptr()
