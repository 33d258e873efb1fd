"""One seeded OpInfo sample for each core ATen op. benchmarks/opinfo.py runs them all."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# The planted rule shows that a wrong answer would be seen. test_xla_rules.py has the real `sinh`.
SCRIPT = """
from crosspath.paths.xla import jax_rule
import opinfo

@jax_rule("aten::sinh")
def slightly_off(x):
    import jax.numpy as jnp
    return jnp.sinh(x) * 1.0001

opinfo.main()
"""
REFUSED = {"_local_scalar_dense.default", "nonzero.default", "index.Tensor", "as_strided.default"}
UNREACHED = {"atan2.out", "native_dropout.default", "rand.default", "randperm.default"}


@pytest.fixture(scope="module")
def ops_by_result(tmp_path_factory):
    file = tmp_path_factory.mktemp("opinfo") / "rows.json"
    command = [sys.executable, "-c", SCRIPT, "--samples", "1", "--first", "24", "--json", file]
    done = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)
    assert file.exists(), f"has torch's private OpInfo API moved?\n{done.stderr}"
    found = {}
    for row in json.loads(file.read_text()):
        found.setdefault(row["result"], {})[row["op"].removeprefix("aten.")] = row["reason"]
    return found


def test_no_sample_is_wrong_or_raises_and_few_are_refused(ops_by_result):
    # One test, so that parallel workers do not each run the samples.
    others = dict(ops_by_result)
    assert list(others.pop("WRONG")) == ["sinh.default"]
    assert set(others.pop("unsupported")) <= REFUSED
    unreached = {op for op in others.pop("no sample") if not op.startswith("sym_")}
    assert unreached <= UNREACHED, "torch has renamed OpInfo entries: see opinfo_samples.py"
    passed = len(others.pop("pass")) + len(others.pop("pass, by shape and dtype"))
    assert passed >= 0.9 * sum(map(len, ops_by_result.values()))
    assert set(others) <= {"unverified"}, others
