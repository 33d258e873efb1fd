"""Seeded OpInfo samples of the core ATen ops with intricate rules. benchmarks/opinfo.py has all."""

import json
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# The planted rule shows that a wrong answer would be seen. test_xla_rules.py has the real `sinh`.
SCRIPT = """
from crosspath.paths.xla import jax_rule
import opinfo, sys

@jax_rule("aten::sinh")
def slightly_off(x):
    import jax.numpy as jnp
    return jnp.sinh(x) * 1.0001

try:
    opinfo.main()
finally:  # in the same process, because loading the samples is slow
    ops = "*max* *min* *pool* sort* topk* pow* div* *mod* rem* clamp* sign* sinh* *norm* *elu* log*"
    flags = ["--edges", "--samples", "1", "--first", "4", "--json", sys.argv[-1] + ".edges"]
    sys.argv[1:] = [*ops.split(), *flags]
    opinfo.main()
"""
OPS = (
    "*pool[23]d* conv* scatter* gather* index_* masked* _fft* *dist* _embedding* grid* pow* "
    "arange* div* sort* topk* native_*norm.* _native* resize* sign* sinh*"
)


def test_every_sample_passes_but_those_of_a_planted_wrong_rule(tmp_path):
    file = tmp_path / "rows.json"
    flags = ["--samples", "2", "--first", "24", "--json", file]
    command = [sys.executable, "-c", SCRIPT, *OPS.split(), *flags]
    done = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)
    assert file.exists(), f"has torch's private OpInfo API moved?\n{done.stderr}"
    rows = json.loads(file.read_text())
    assert len(rows) >= 40
    # "no sample" here means that torch has renamed an entry that opinfo_samples.py lists.
    others = {row["op"]: row["result"] for row in rows if row["result"] != "pass"}
    assert others == {"aten.sinh.default": "WRONG"}, done.stdout
    assert done.returncode == 1
    edged = {row["op"]: row["result"] for row in json.loads(Path(f"{file}.edges").read_text())}
    assert list(edged.values()).count("pass") > 35
    assert [op for op in edged if edged[op] in ("WRONG", "RAISED")] == ["aten.sinh.default"]
