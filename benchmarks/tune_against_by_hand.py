"""What `tune` finds on a GPU, against default `torch.compile` and an expert's usual settings."""

import argparse
from pathlib import Path
from typing import Any

from alone import Alone, in_turns

from crosspath.base import stats
from crosspath.commands.tune.command import tune
from crosspath.reports.formatting import latency

KNOWN = Path(__file__).with_name("well_known.py")
MODELS = {name: f"{KNOWN}:{name}" for name in ("resnet50", "bert_base", "vit_base")}
MODELS["decode-8b"] = "decode-8b"
_LAST = """
model = model.to(memory_format=torch.channels_last)
args = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in args]
"""
_COMPILE = "fast = torch.compile(model, options={{'triton.cudagraphs': {}, 'freezing': {}}})"
BY_HAND = {
    "graphs": _COMPILE.format(True, False),
    "graphs+freezing": _COMPILE.format(True, True),
    "aot": """
from torch._inductor import aoti_compile_and_package, aoti_load_package
fast = aoti_load_package(aoti_compile_and_package(torch.export.export(model, args)))
""",
}


def by_hand(name: str) -> dict[str, str]:
    with_last = {"graphs+freezing": _LAST + BY_HAND["graphs+freezing"]}
    return BY_HAND | (with_last if name == "resnet50" else {})


def set_against(name: str, winner: Any, others: dict[str, Alone]) -> None:
    for setting, rounds in zip(others, in_turns(*others.values()), strict=True):
        ms = stats.latency_if_steady(rounds)
        ratio = ms and stats.ratio(ms, winner.latency_ms)
        print(f"{name}, {setting}: {latency(ms)} ms, {latency(ratio)} of the winner's", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--paths")
    parser.add_argument("--out", type=Path, help="keep each run, in a folder of its name")
    flags = parser.parse_args()
    options = {"device": "cuda", "dtype": "float16", "paths": flags.paths}

    def alone(name: str, lines: str) -> Alone:
        return Alone(MODELS[name], options["device"], options["dtype"], lines)

    experts = {n: {key: alone(n, lines) for key, lines in by_hand(n).items()} for n in flags.models}
    for expert in (each for own in experts.values() for each in own.values()):
        expert.wait_until_ready()
    winners = {}
    for name in flags.models:
        run = tune(MODELS[name], flags.budget, out=flags.out and flags.out / name, **options)
        winner = winners[name] = next(row for row in run.results if row.chosen)
        print(
            f"{name}: {winner.path}, {latency(winner.latency_ms)} ms, "
            f"{latency(winner.speedup_over_default)} times the default, the best of "
            f"{len(run.results)} in {run.environment['tuning']['took_s']:.0f} s",
            flush=True,
        )
        set_against(name, winner, experts[name])
    snippets = {name: alone(name, winner.snippet) for name, winner in winners.items()}
    for snippet in snippets.values():
        snippet.wait_until_ready()
    for name, snippet in snippets.items():
        set_against(name, winners[name], {"its snippet": snippet})


if __name__ == "__main__":
    main()
