"""The answers of `portability`, each with its evidence."""

from collections.abc import Iterator, Sequence

from crosspath.base.text import plural
from crosspath.commands.portability.records import PortabilityResult
from crosspath.records.run import Run
from crosspath.reports import formatting
from crosspath.reports.document import Block, Bullets, ByFormat, Heading, Paragraph, Verdict
from crosspath.reports.pages.run import tables


def page(run: Run) -> list[Block]:
    return [*formatting.panels(run, "portability", _workload), formatting.footer(run)]


def _workload(rows: Sequence[PortabilityResult]) -> Iterator[Block]:
    row, warnings = rows[0], formatting.remarks(rows)
    measured = sum(answer.answer is not None for answer in row.answers)
    said = f"{measured} of {plural(len(row.answers), 'question')} on portability answered here"
    if row.status != "ok":
        said = formatting.capitalised(formatting.problem(row))
    yield Verdict(f"{said}.", row.status == "ok", warnings=warnings.items)
    if not row.answers:
        yield from tables([own for own in row.rows if not own.generated_only])
    for answer in row.answers:
        sentence = f"{formatting.capitalised(answer.answer or 'not measured here')}."
        measure = [f"to measure it: `{answer.command}`"] if answer.command else []
        plain = Paragraph(f"{answer.question} {sentence}")
        yield ByFormat([Heading(answer.question), Paragraph(sentence)], [plain])
        yield Bullets([*answer.evidence, *measure])
    yield warnings
