"""ONNX Runtime: translating the exported graph, choosing a provider, and running."""

import os

# Workers have this already. It covers a program that imports the path itself.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
