"""Records rendered for a person or a program. Nothing here imports torch."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from crosspath.errors import CrosspathError, suggest
from crosspath.records import Run
from crosspath.reports import (
    breaks_page,
    check_page,
    code_page,
    document,
    flat,
    fusion_page,
    kernels_page,
    portability_page,
    run_page,
    shapes_page,
)
from crosspath.store import load, to_json

FORMATS = ("table", "markdown", "csv", "json")


def check_format(name: str) -> str:
    if name not in FORMATS:
        close = suggest({"md": "markdown"}.get(name, name), FORMATS)
        raise CrosspathError(
            f"there is no format {name!r}.{close}", f"The formats are: {', '.join(FORMATS)}."
        )
    return name


@dataclass(frozen=True)
class View:
    """Which part of a run's kernels to show: the flags of the same names."""

    show: str | None = None
    stage: str | None = None
    by: str = "line"
    colour: bool = False

    def __post_init__(self) -> None:
        code_page.check_stage(self.stage)
        fusion_page.check_side(self.by)


def render(runs: Sequence[Run], format: str, view: View | None = None) -> str:
    view = view or View()
    wanted = view.show or (view.stage and "all")
    if wanted:
        runs = [code_page.narrowed(run, wanted) for run in runs]
    if check_format(format) == "csv":
        return flat.to_csv(runs)
    if format == "json":
        texts = [to_json(run) for run in runs]
        return texts[0] if len(texts) == 1 else f"[{','.join(texts)}]\n"
    pages: dict[str, Callable[[Run], list[document.Block]]] = {
        "run": run_page.page,
        "breaks": breaks_page.page,
        "check": check_page.page,
        "shapes": shapes_page.page,
        "kernels": kernels_page.page,
        "portability": portability_page.page,
        "fusion": lambda run: fusion_page.page(run, view.by),
    }
    if wanted:
        code = partial(code_page.page, wanted=wanted, stage=view.stage or "source")
        pages |= dict.fromkeys(("run", "kernels", "fusion"), code)
    blocks = [block for run in runs for block in pages[run.command](run)]
    if format == "table":
        return document.to_text(blocks, view.colour)
    return document.to_markdown(blocks)


def report(
    *runs: Run | str | os.PathLike[str],
    format: str = "table",
    show: str | int | None = None,
    stage: str | None = None,
    by: str = "line",
) -> str:
    """Renders runs, given as records or as the paths where they are stored.

    `show`, `stage` and `by` are the flags of `kernels` and `fusion`.
    """
    view = View(None if show is None else str(show), stage, by)
    return render([run if isinstance(run, Run) else load(run) for run in runs], format, view)
