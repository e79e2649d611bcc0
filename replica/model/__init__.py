"""Real models. torch holds the tensors and samples; ONNX Runtime computes the forward pass.

Only this package imports either, and only a `--model` other than `sim` imports this package.
"""

import os

# Unless it finds this when it is imported, ONNX Runtime reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
