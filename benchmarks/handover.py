"""Each snippet and loader of a stored run, timed alone, against the latency that was reported."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alone import Alone, in_turns

import crosspath
from crosspath.base import stats

_LOADER = """
import sys
sys.path.insert(0, {folder!r})
import loader
if not hasattr(loader, "from_numpy"):
    fast = loader.load(model)
else:
    def native(x):
        array = (x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy()
        return loader.from_numpy(array, str(x.dtype).removeprefix("torch."))
    fast, args = loader.load(), [native(x) for x in args]
    wait = getattr(loader, "jax", None) and loader.jax.block_until_ready
"""


def handed_over(row: Any) -> Iterator[tuple[str, str]]:
    # A snippet that only loads a folder is that folder's loader.
    if getattr(row, "confirmed", False) and row.snippet and "loader.py" not in row.snippet:
        yield "snippet", row.snippet
    if row.folder:
        yield "loader", _LOADER.format(folder=str(Path(row.folder).absolute()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="of tune or export, at the model's own sizes")
    for name in parser.parse_args().runs:
        for row in crosspath.load(name).results:
            for kind, lines in handed_over(row):
                (rounds,) = in_turns(Alone(row.model, row.device, row.dtype, lines))
                ms = stats.latency(rounds).median if any(rounds) else None
                reported = row.latency_ms.median
                said = (
                    f"{ms:.3g} ms alone, {ms / reported:.2f} of {reported:.3g}" if ms else "failed"
                )
                print(f"{Path(row.model).name}, {row.path}, {kind}: {said}", flush=True)


if __name__ == "__main__":
    main()
