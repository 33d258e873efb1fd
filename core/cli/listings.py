"""The output of `models` and `doctor`."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from crosspath.base.records import FORMAT
from crosspath.base.text import assignments
from crosspath.commands.doctor import Finding
from crosspath.engine.catalog import Block as ReferenceBlock
from crosspath.engine.recipes import FORMS
from crosspath.reports import check_format, flat, render_blocks
from crosspath.reports.document import Block, Paragraph, Table


def render_models(blocks: Sequence[ReferenceBlock], format: str) -> str:
    rows = []
    for block in blocks:
        sizes = assignments({key: "auto" if v is None else v for key, v in block.sizes.items()})
        rows += (
            [[block.name, sizes]] if block.preset_of else [[block.name, block.summary], ["", sizes]]
        )
    page: list[Block] = [
        Table(("model", "what it is, and its sizes for --set"), rows, "lw"),
        Paragraph(FORMS),
    ]
    return _render(blocks, page, format)


def render_findings(findings: Sequence[Finding], format: str) -> str:
    rows = [
        [f.subject, "yes" if f.works else "no", f"{f.detail} {f.fix}".strip()] for f in findings
    ]
    return _render(findings, [Table(("what", "works", "detail"), rows, "llw")], format)


def _render(records: Sequence[Any], page: list[Block], format: str) -> str:
    results = [dataclasses.asdict(record) for record in records]
    if check_format(format) == "json":
        return json.dumps({"format": FORMAT, "results": results}, indent=1) + "\n"
    if format == "csv":
        return flat.table_to_csv([flat.flatten(result) for result in results])
    return render_blocks(page, format)
