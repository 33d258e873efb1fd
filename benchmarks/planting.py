"""Makes a benchmark's own paths known to crosspath, as an installed package would."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def planted(module: str, *names: str) -> Iterator[None]:
    """`module` is a file in this folder, and serves each of `names`."""
    with tempfile.TemporaryDirectory() as folder:
        metadata = Path(folder, f"{module}-1.dist-info")
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        entries = "".join(f"{name} = {module}\n" for name in names)
        (metadata / "entry_points.txt").write_text(f"[crosspath.paths]\n{entries}")
        sys.path += [folder, str(Path(__file__).parent)]
        yield
