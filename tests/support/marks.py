"""Skips for the tests that need more than a GPU."""

import importlib.metadata

import pytest


def needs(package):
    is_absent = not any(importlib.metadata.distributions(name=package))
    return pytest.mark.skipif(is_absent, reason=f"{package} is not installed")


needs_onnx_cuda, needs_webgpu = needs("onnxruntime-gpu"), needs("onnxruntime-ep-webgpu")
