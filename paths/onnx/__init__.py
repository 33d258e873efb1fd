"""ONNX Runtime: translating the exported graph, choosing a provider, and running."""
