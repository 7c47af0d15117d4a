"""Compile quantized neural networks to bit-exact streaming FPGA accelerators."""

import os

# By default, importing ONNX Runtime starts a telemetry uploader and leaves its session file in TMPDIR.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
