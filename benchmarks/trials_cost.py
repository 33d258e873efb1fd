"""What the default trials find on sound models, and their share of the time to the table."""

import argparse
import json
import re
import subprocess
import sys
import tempfile

from tabulate import tabulate

import crosspath

HUGGING_FACE = (
    "distilbert/distilgpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-t5/t5-small",
    "facebook/dinov2-small",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)


def measure(model: str, flags: list[str]) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "crosspath", "run", model, "--format", "json", "--out", folder, *flags]
        done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    rows = [row for row in json.loads(done.stdout)["results"] if row["compiler"] != "eager"]
    at = {what: float(when) for when, what in re.findall(r"\[ *([\d.]+)s].*: (.*)", done.stderr)}
    spent = at["done"] - at["trying other inputs"]
    others = [
        f"{row['path']}, {each.get('name', 'example')}: {each['status']}, {each['reason']}"
        for row in rows
        for each in (row, *row["trials"])
        if each["status"] != "ok"
    ]
    added = f"{spent / (at['done'] - spent):.1%}"
    return [model, len(rows[0]["trials"]), at["done"], round(spent, 1), added, "; ".join(others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `run`.")
    parser.add_argument("--models", nargs="+", help="default: every block, and five from the hub")
    given, flags = parser.parse_known_args()
    blocks = [block.name for block in crosspath.list_models() if not block.preset_of]
    models = given.models or [*blocks, *(f"hf:{name}" for name in HUGGING_FACE)]
    header = ["model", "trials", "table, s", "trials, s", "added", "not ok"]
    print(tabulate([measure(model, flags) for model in models], header, "github"))


if __name__ == "__main__":
    main()
