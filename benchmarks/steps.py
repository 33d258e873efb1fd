"""Does `--steps` raise false alarms, does it find planted faults, and what does it cost?

python benchmarks/steps.py [alarms] [faults] [cost] [--device cuda] [--jobs 8]
"""

import argparse
import contextlib
import random
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import crosspath
from crosspath.engine import steps as steps_pass
from crosspath.runtime.fork_server import keeping_fork_servers

HERE = Path(__file__).parent
TEXT, IMAGES = HERE / "steps_text.py", HERE / "steps_images.py"
RIGHT = {
    "gpt": (f"{TEXT}:gpt", {}),
    "gpt-bfloat16": (f"{TEXT}:gpt", {"params": {"autocast": True}}),
    "lora": (f"{TEXT}:lora", {"train": True}),
    "resnet": (f"{IMAGES}:resnet", {"train": True}),
}
TARGETS = [
    name.format(layer)
    for layer in range(3)
    for name in (
        "gradient of self.net.layers.{}.weight",
        "gradient of self.net.layers.{}.bias",
        "self.net.layers.{}.mean",
    )
]
FAULTS, LAST_START = 20, 12
PRELOAD = ("crosspath.paths.inductor.path", "torch._inductor.compile_fx")
# Each process keeps its fork server, so that torch is imported once.
SERVERS = contextlib.ExitStack()


def keep_servers():
    SERVERS.enter_context(keeping_fork_servers(PRELOAD))


def row_of(flags, model, **options):
    shared = {"paths": flags.path, "device": flags.device, "threads": 1, "jobs": 1}
    (row,) = crosspath.run(model, seconds=0.05, progress=False, **shared, **options).results
    return row


def alarm(flags, name, seed):
    model, options = RIGHT[name]
    row = row_of(flags, model, steps=flags.steps, seed=seed, **options)
    is_quiet = row.is_correct and row.steps_compared == flags.steps
    flips = row.notice("steps-flipped")
    print(
        f"{name}, seed {seed}: {row.status} for {row.steps_compared} steps, "
        f"{row.steps_in_doubt} in doubt, {flips.figures['count'] if flips else 0} retried, "
        f"drift {row.drift or 0:.1e}, control {row.control_drift or 0:.1e}",
        *([] if is_quiet else [row.reason, *row.findings]),
        *(warning for warning in row.warnings if not is_quiet or row.steps_in_doubt),
        flush=True,
    )
    return is_quiet


def fault(flags, number):
    draw = random.Random(number)
    target, start = draw.randrange(len(TARGETS)), draw.randint(1, LAST_START)
    size = draw.choice((1, -1)) * round(10 ** draw.uniform(-2, -1), 4)
    params = {"target": target, "size": size, "start": start}
    row = row_of(flags, f"{IMAGES}:planted", params=params, steps=LAST_START, seed=number)
    is_found = (row.status, row.first_bad_step, row.first_bad_value) == (
        "wrong",
        start,
        TARGETS[target],
    )
    said = "found" if is_found else f"MISSED ({row.status}, {row.first_bad_step}: {row.reason})"
    print(f"{size:+.1%} in {TARGETS[target]} from step {start}: {said}", flush=True)
    return is_found


def steps_cost(flags, count):
    """The seconds of the steps alone, and the peak of the worker that took them."""
    found, run_steps = [], steps_pass._run_steps

    def timed(job, judged, count):
        status = Path(f"/proc/{judged.worker.pid}/status")
        start = time.perf_counter()
        run_steps(job, judged, count)
        peak_kb = status.read_text().partition("VmHWM:")[2].split()[0]
        found.extend([time.perf_counter() - start, int(peak_kb) / 1000])

    steps_pass._run_steps = timed
    start, row = time.perf_counter(), row_of(flags, RIGHT["gpt"][0], steps=count)
    steps_pass._run_steps = run_steps
    plain = count * row.latency_ms.median / 1000
    print(
        f"--steps {count}: {found[0]:.1f} s of {time.perf_counter() - start:.0f} s, where a plain "
        f"compiled loop takes {plain:.2f} s ({found[0] / plain:.0f}×); peak {found[1]:.0f} MB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["alarms", "faults", "cost"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--path", default="inductor")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--models", nargs="+", default=list(RIGHT), choices=RIGHT)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5), help="of the GPT")
    parser.add_argument("--faults", nargs="+", type=int, default=range(FAULTS))
    flags = parser.parse_args()
    with ProcessPoolExecutor(flags.jobs, get_context("spawn"), keep_servers) as pool:
        work = {"alarms": [], "faults": []}
        if "alarms" in flags.parts:
            runs = [
                (m, s)
                for s in flags.seeds
                for m in flags.models
                if "gpt" in m or s == flags.seeds[0]
            ]
            work["alarms"] = [pool.submit(alarm, flags, *run) for run in runs]
        if "faults" in flags.parts:
            work["faults"] = [pool.submit(fault, flags, number) for number in flags.faults]
        for part, said in (("alarms", "runs had no alarm"), ("faults", "faults were found")):
            if results := [each.result() for each in work[part]]:
                print(f"{sum(results)} of {len(results)} {said}", flush=True)
        for count in (10, 50, 100) if "cost" in flags.parts else ():
            pool.submit(steps_cost, flags, count).result()


if __name__ == "__main__":
    main()
