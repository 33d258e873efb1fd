"""Records rendered for a person or a program. Nothing here imports torch."""

import os
from collections.abc import Sequence

from crosspath.errors import CrosspathError, suggest
from crosspath.records import Run

FORMATS = ("table", "markdown", "csv", "json")


def check_format(name: str) -> str:
    if name not in FORMATS:
        close = suggest({"md": "markdown"}.get(name, name), FORMATS)
        raise CrosspathError(
            f"there is no format {name!r}.{close}", f"The formats are: {', '.join(FORMATS)}."
        )
    return name


def render(runs: Sequence[Run], format: str) -> str:
    from crosspath.reports import breaks_page, check_page, document, flat, run_page, shapes_page
    from crosspath.store import to_json

    if check_format(format) == "csv":
        return flat.to_csv(runs)
    if format == "json":
        texts = [to_json(run) for run in runs]
        return texts[0] if len(texts) == 1 else f"[{','.join(texts)}]\n"
    pages = {
        "run": run_page.page,
        "breaks": breaks_page.page,
        "check": check_page.page,
        "shapes": shapes_page.page,
    }
    blocks = [block for run in runs for block in pages[run.command](run)]
    return document.to_text(blocks) if format == "table" else document.to_markdown(blocks)


def report(*runs: Run | str | os.PathLike[str], format: str = "table") -> str:
    """Renders runs, given as records or as the paths where they are stored."""
    from crosspath.store import load

    return render([run if isinstance(run, Run) else load(run) for run in runs], format)
