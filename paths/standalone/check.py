"""Runs the sample inputs through loader.py, and exits with 1 unless each output is as expected.

The expected outputs are the original model's, in the precision that manifest.json calls the
reference. The limits are those by which the files were verified.
"""

import importlib
import json
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
MASK_FILL = -1e4


def problem(got: np.ndarray, expected: np.ndarray, limits: dict[str, float] | None) -> str | None:
    if got.shape != expected.shape:
        return f"has shape {got.shape}, not {expected.shape}"
    if limits is None:  # it could not be verified, as when it is random
        return None
    if expected.dtype.kind not in "fc":
        differing = np.count_nonzero(got != expected)
        return f"differs in {differing} of {got.size} values" if differing else None
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    got, expected = (x.astype(wide).ravel().view(np.float64) for x in (got, expected))
    # A mask's fill value would swamp the scale of the real values.
    finite = np.isfinite(expected)
    apart = ~finite | (expected <= min(MASK_FILL, expected[finite].min(initial=0) / 2))
    if not np.allclose(got[apart], expected[apart], rtol=limits["max"], equal_nan=True):
        return "differs in its NaNs, infinities or mask fills"
    error, size = np.abs(got[~apart] - expected[~apart]), np.abs(expected[~apart])
    rms = np.sqrt(np.sum(error**2) / (np.sum(size**2) or size.size or 1))
    worst = error.max(initial=0) / (size.max(initial=0) or 1)
    for kind, value in (("rms", rms), ("max", worst)):
        if not value <= limits[kind]:
            return f"has {kind} error {value:.1e}, where {limits[kind]:.1e} is allowed"
    return None


def results(manifest: dict[str, Any], arrays: Any) -> Iterator[dict[str, np.ndarray]]:
    """For each sample in turn, the outputs and the state that it leaves."""
    sys.path.insert(0, str(HERE))
    loader = importlib.import_module("loader")

    if manifest["kind"] == "torch":
        with (HERE / "example.pkl").open("rb") as file:
            model, run = pickle.load(file)
        fast = loader.load(model)
        yield from (run(fast, index) for index in range(len(manifest["samples"])))
        return
    model = loader.load()
    for index in range(len(manifest["samples"])):
        inputs = {
            port["name"]: loader.from_numpy(arrays[f"{index}.{port['name']}"], port["dtype"])
            for port in manifest["inputs"]
        }
        found = model(**inputs) | model.state
        yield {name: loader.to_numpy(value) for name, value in found.items()}


def main() -> int:
    sys.dont_write_bytecode = True
    manifest = json.loads((HERE / "manifest.json").read_text(encoding="utf-8"))
    arrays, failed = np.load(HERE / "samples.npz"), False
    for index, got in enumerate(results(manifest, arrays)):
        for name, limits in manifest["samples"][index].items():
            if found := problem(got[name], arrays[f"{index}.{name}"], limits):
                print(f"sample {index + 1}: {name} {found}", file=sys.stderr)
                failed = True
    print("FAILED" if failed else "ok: each output of each sample is as expected")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
