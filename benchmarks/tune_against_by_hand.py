"""What `tune` finds on a GPU, against default `torch.compile` and an expert's usual settings."""

import argparse
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from alone import Alone

from crosspath.commands.tune.command import tune
from crosspath.engine import passes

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


class Turns:
    """Lets several searches compile at once, while each timing has the machine to itself."""

    def __init__(self, searches: int) -> None:
        self._working, self._waiting, self._changed = searches, 0, threading.Condition()
        self._time, passes.time = passes.time, self.time

    def time(self, *arguments: Any) -> None:
        with self._changed:
            self._waiting += 1
            self.leave()
            self._changed.wait_for(lambda: not self._working)
            self._time(*arguments)
            self._waiting -= 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting or self._working)
            self._working += 1

    def leave(self) -> None:
        with self._changed:
            self._working -= 1
            self._changed.notify_all()


def set_against(winners: dict[str, Any], others: dict[tuple[str, str], Alone]) -> None:
    for other in others.values():
        other.wait_until_ready()
    for (name, setting), other in others.items():
        ms, ours = other.milliseconds(), winners[name].latency_ms.median
        said = f"{ms:.3f} ms, {ms / ours:.2f} of the winner's reported time" if ms else "failed"
        print(f"{name}, {setting}: {said}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--paths")
    parser.add_argument("--together", action="store_true", help="search all models at once")
    parser.add_argument("--out", type=Path, help="keep each run, in a folder of its name")
    flags = parser.parse_args()
    options = {"device": "cuda", "dtype": "float16", "paths": flags.paths}
    turns = Turns(len(flags.models)) if flags.together else None

    def winner_of(name: str) -> Any:
        try:
            run = tune(MODELS[name], flags.budget, out=flags.out and flags.out / name, **options)
        finally:
            if turns:
                turns.leave()
        winner = next(row for row in run.results if row.chosen)
        print(
            f"{name}: {winner.path}, {winner.latency_ms.median:.3f} ms, "
            f"{winner.speedup_over_default.median:.2f}× the default, the best of "
            f"{len(run.results)} in {run.environment['tuning']['took_s']:.0f} s",
            flush=True,
        )
        return winner

    def alone(name: str, lines: str) -> Alone:
        return Alone(MODELS[name], "cuda", "float16", lines)

    experts = {(n, key): alone(n, lines) for n in flags.models for key, lines in by_hand(n).items()}
    for expert in () if turns else experts.values():
        expert.wait_until_ready()
    with ThreadPoolExecutor(len(flags.models) if turns else 1) as pool:
        winners = dict(zip(flags.models, pool.map(winner_of, flags.models), strict=True))
    mean = geometric_mean(row.speedup_over_default.median for row in winners.values())
    print(f"geometric mean: {mean:.2f}×", flush=True)
    set_against(winners, experts)
    set_against(winners, {(n, "its snippet"): alone(n, row.snippet) for n, row in winners.items()})


if __name__ == "__main__":
    main()
