"""How much of core ATen the JAX lowering gets right, on PyTorch's own OpInfo samples."""

import argparse
import gc
import json
import multiprocessing
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import opinfo_samples
import torch
from opinfo_trials import Verdict, try_cases
from tabulate import tabulate

# An op gets the first of these that any of its samples has.
_WORST_FIRST = {
    "wrong": "WRONG",
    "raised": "RAISED",
    "unsupported": "unsupported",
    "export": "fails in export",
    "unverified": "unverified",
    "ok": "pass",
    "form": "pass, by shape and dtype",
}
_NO_SAMPLE = "no sample"


@dataclass
class Row:
    op: str
    result: str
    samples: dict[str, int]
    adapted: bool
    reason: str


def summarise(subject: str, verdicts: list[Verdict]) -> Row:
    counts = Counter(verdict.status for verdict in verdicts)
    worst = next((v for status in _WORST_FIRST for v in verdicts if v.status == status), None)
    if worst is None:
        return Row(subject, _NO_SAMPLE, {}, False, "")
    reason = f"{worst.reason} [{worst.case.origin}]" if worst.reason else ""
    return Row(subject, _WORST_FIRST[worst.status], dict(counts), worst.case.adapted, reason)


@torch.no_grad()
def measure(flags: argparse.Namespace, job: int) -> list[Row]:
    """The rows of this job's share of the ops."""
    warnings.simplefilter("ignore")  # the samples use deprecated arguments on purpose
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of torch and its sample table
    ops = {str(op): op for op in opinfo_samples.core_ops()}
    subjects = [
        subject
        for subject in (opinfo_samples.entry_names() if flags.entries else ops)
        if any(fnmatchcase(subject.removeprefix("aten."), pattern) for pattern in flags.ops)
    ][job :: flags.jobs]
    cases = []
    for subject in subjects:
        if flags.entries:
            found = opinfo_samples.cases_of_entry(subject, flags.first)
        else:
            found = opinfo_samples.cases_of(ops[subject], flags.first)
        if flags.gradients:
            found = [case for case in found if any(t.is_floating_point() for t in case.tensors())]
        chosen = opinfo_samples.some_of(found, flags.samples, flags.seed)
        if flags.edges:
            floats = [c for c in found if any(t.is_floating_point() for t in c.tensors())]
            some = opinfo_samples.some_of(floats, flags.samples, flags.seed)
            chosen = [edged for case in some for edged in opinfo_samples.at_the_edges(case)]
        cases += chosen
    verdicts = defaultdict(list)
    for verdict in try_cases(cases, flags.gradients):
        verdicts[verdict.case.subject].append(verdict)
    return [summarise(subject, verdicts[subject]) for subject in subjects]


def show(rows: list[Row]) -> None:
    lines = [
        [
            row.op,
            row.result + (" (adapted samples)" if row.adapted else ""),
            ", ".join(f"{count} {status}" for status, count in row.samples.items()),
            row.reason,
        ]
        for row in rows
        if row.samples
    ]
    print(tabulate(lines, ["op", "result", "samples", "reason"], "github"))
    print("\nNo sample:", ", ".join(row.op for row in rows if not row.samples) or "none")
    print(f"\nOf {len(rows)}, on torch {torch.__version__}:")
    for result, count in Counter(row.result for row in rows).most_common():
        print(f"  {count:4} {count / len(rows):6.1%}  {result}")
    adapted = sum(row.adapted and row.result == "pass" for row in rows)
    print(f"{adapted} of the passes are on adapted samples.")
    samples = sum((Counter(row.samples) for row in rows), Counter[str]())
    print(f"{samples.total()} samples:", ", ".join(f"{n} {s}" for s, n in samples.most_common()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=["*"], help="patterns, such as 'conv*'")
    parser.add_argument("--samples", type=int, help="at most this many an op, drawn by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, help="make only this many of an entry's samples")
    parser.add_argument("--gradients", action="store_true", help="judge jax.vjp against autograd")
    parser.add_argument("--edges", action="store_true", help="put in NaN, infinity and zeros")
    parser.add_argument("--entries", action="store_true", help="every OpInfo entry, core or not")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--jobs", type=int, default=1, help="share the ops among processes")
    flags = parser.parse_args()
    if flags.jobs == 1:
        rows = measure(flags, 0)
    else:
        with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn")) as pool:
            shares = pool.map(partial(measure, flags), range(flags.jobs))
            rows = sorted((row for share in shares for row in share), key=lambda row: row.op)
    if not rows:
        parser.error(f"no op matches {' '.join(flags.ops)}")
    show(rows)
    if flags.json:
        flags.json.write_text(json.dumps([asdict(row) for row in rows], indent=1))
    sys.exit(any(row.result in ("WRONG", "RAISED") for row in rows))


if __name__ == "__main__":
    main()
