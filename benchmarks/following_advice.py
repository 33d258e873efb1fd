"""Pastes the first fix that `breaks` prints into the model's file, and traces that afresh.

    python benchmarks/following_advice.py [MODEL…]

Each model is called at two sizes, so that a fix which recompiles shows it.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import crosspath

MODELS = ("wav2vec2", "whisper", "detr", "longformer", "llama_dynamic_rope", "vilt")
FILE = """\
import torch
import breaking_models

def build():
    model, inputs = breaking_models.{name}()
{pasted}
    return model, (), inputs(2)

def calls():
    inputs = breaking_models.{name}()[1]
    return [((), inputs(2)), ((), inputs(3))]
"""


def trace(folder, name, pasted, *flags):
    """The page that a user reads, and the row behind it."""
    out = folder / f"{name}_{'after' if pasted else 'before'}"
    file = out.with_suffix(".py")
    file.write_text(FILE.format(name=name, pasted=textwrap.indent(pasted, "    ")))
    command = [sys.executable, "-m", "crosspath", "breaks", file.name, "--device", "cpu"]
    command += ["--format", "markdown", "--out", out.name, *flags]
    page = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(page, file=sys.stderr)
    return page, crosspath.load(out).results[0]


def figures(row):
    limit = "hit" if row.at_recompile_limit else "not hit"
    return len(row.breaks), f"{row.uncompiled_share:.1%}", len(row.recompiles), limit


def main():
    print("| model | breaks | ops in eager | recompiles | recompile limit | pasted |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as made:
        folder = Path(made)
        shutil.copy(Path(__file__).with_name("breaking_models.py"), folder)
        for name in sys.argv[1:] or MODELS:
            page, before = trace(folder, name, "")
            cells, pasted = figures(before), "no fix was advised"
            if fix := re.search(r"```python\n(.*?)```", page, re.DOTALL):
                _, after = trace(folder, name, fix[1], "--no-retrace")
                cells = [f"{old} → {new}" for old, new in zip(cells, figures(after), strict=True)]
                pasted = "; ".join(fix[1].splitlines())
            print(f"| {name} | {' | '.join(map(str, cells))} | {pasted} |", flush=True)


if __name__ == "__main__":
    main()
