"""Reports as HTML: one file that needs no network, or a fragment for a notebook."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from crosspath.base.text import listing, plural, printable
from crosspath.records.path_info import EAGER
from crosspath.records.run import Run
from crosspath.reports.across_runs import Column
from crosspath.reports.document import CODE_SPAN, Block, plain
from crosspath.reports.web.sections import sections

_MOST_MODELS_NAMED = 3


def report(runs: Sequence[Run], sides: Sequence[Column], by: str) -> str:
    models = list(dict.fromkeys(row.model for run in runs for row in run.results))
    named = plural(len(models), "model") if models[_MOST_MODELS_NAMED:] else listing(models)
    return _page(title=named, sections=sections(runs, sides, by))


def plain_page(blocks: Sequence[Block]) -> str:
    return _page(title="", sections=[], blocks=[*plain(blocks)])


def fragment(blocks: Sequence[Block]) -> str:
    return _render("fragment.html", blocks=plain(blocks))


def _page(**contents: Any) -> str:
    script = _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    style = Markup(_asset("page.css"))
    html = _render("page.html", style=style, script=Markup(script), digest=digest, **contents)
    # Plain ASCII survives whatever encoding stdout has.
    return html.encode("ascii", "xmlcharrefreplace").decode()


def _render(name: str, **contents: Any) -> str:
    # A path keeps its colour and mark in every chart of a page.
    numbers: dict[str, int] = {EAGER: 0}

    def series(path: str) -> int:
        return numbers.setdefault(path, len(numbers))

    return _templates().get_template(name).render(series=series, **contents)


def _prose(text: str) -> Markup:
    """What stands in backticks is set as code. The text is escaped first."""
    return Markup(CODE_SPAN.sub(r"<code>\g<code></code>", str(escape(printable(text)))))


def _asset(name: str) -> str:
    return (resources.files(__name__) / "templates" / name).read_text(encoding="utf-8")


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters["kind"] = lambda part: type(part).__name__
    templates.filters["prose"] = _prose
    templates.filters["percent"] = lambda share: f"{100 * share:.2f}%"
    return templates
