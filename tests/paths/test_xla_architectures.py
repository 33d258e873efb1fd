"""A few of the architectures in benchmarks/architectures.py."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text", "whisper"])
def test_a_tiny_transformers_model_is_ok(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    row = importlib.import_module("architectures").try_architecture(name)
    assert (row.status, row.reason) == ("ok", None)
