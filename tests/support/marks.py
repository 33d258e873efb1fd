"""Skips for the tests that need a package, or a later torch than the oldest that we take."""

import importlib.metadata

import pytest
import torch


def needs(package):
    is_absent = not any(importlib.metadata.distributions(name=package))
    return pytest.mark.skipif(is_absent, reason=f"{package} is not installed")


def needs_later_torch(why):
    return pytest.mark.skipif(torch.__version__ < "2.12", reason=f"in torch 2.11, {why}")


needs_onnx_cuda, needs_webgpu = needs("onnxruntime-gpu"), needs("onnxruntime-ep-webgpu")
