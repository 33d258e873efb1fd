"""What `tune` finds on a GPU, against default `torch.compile` and an expert's usual settings."""

import argparse
from pathlib import Path
from statistics import geometric_mean

from alone import Alone

from crosspath.commands.tune.command import tune

KNOWN = Path(__file__).with_name("well_known.py")
MODELS = {name: f"{KNOWN}:{name}" for name in ("resnet50", "bert_base", "vit_base")}
MODELS["decode-8b"] = "decode-8b"
_LAST = """
model = model.to(memory_format=torch.channels_last)
args = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in args]
"""
_COMPILE = "fast = torch.compile(model, options={{'triton.cudagraphs': {}, 'freezing': {}}})"
BY_HAND = {
    "default": "fast = torch.compile(model)",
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--paths")
    parser.add_argument("--out", type=Path, help="keep each run, in a folder of its name")
    flags = parser.parse_args()
    options = {"device": "cuda", "dtype": "float16", "paths": flags.paths}
    winners = {}
    for name in flags.models:
        run = tune(MODELS[name], flags.budget, out=flags.out and flags.out / name, **options)
        winner = winners[name] = next(row for row in run.results if row.chosen)
        print(
            f"{name}: {winner.path}, {winner.latency_ms.median:.3f} ms, "
            f"{winner.speedup_over_default.median:.2f}× the default, the best of "
            f"{len(run.results)} in {run.environment['tuning']['took_s']:.0f} s",
            flush=True,
        )
    mean = geometric_mean(row.speedup_over_default.median for row in winners.values())
    print(f"geometric mean: {mean:.2f}×", flush=True)
    others = {
        (name, setting): Alone(MODELS[name], "cuda", "float16", lines)
        for name, winner in winners.items()
        for setting, lines in (by_hand(name) | {"tune's snippet": winner.snippet}).items()
    }
    for other in others.values():
        other.wait_until_ready()
    for (name, setting), other in others.items():
        ms, ours = other.milliseconds(), winners[name].latency_ms.median
        said = f"{ms:.3f} ms, {ms / ours:.2f} of the winner's reported time" if ms else "failed"
        print(f"{name}, {setting}: {said}", flush=True)


if __name__ == "__main__":
    main()
