"""The answers of `portability`, each with its evidence."""

from crosspath.base.records import Answer, Run
from crosspath.reports import figures, run_page
from crosspath.reports.document import Block, Bullets, Heading, Paragraph


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    for title, (row, *_) in figures.by_workload(run.results).items():
        blocks.append(Heading(title))
        blocks += (
            []
            if row.status == "ok"
            else [Paragraph(f"{figures.capitalised(figures.problem(row))}.")]
        )
        ran = [own for own in row.rows if not own.generated_only]
        blocks += [] if row.answers else run_page.tables(ran)
        for answer in row.answers:
            sentence, *evidence = said(answer)
            blocks += [Paragraph(f"{answer.question} {sentence}"), Bullets(evidence)]
        blocks += [Paragraph(figures.capitalised(text)) for text in row.warnings]
    return blocks + figures.footer(run, ("torch", "triton", "onnxruntime", "jax"))


def said(answer: Answer) -> list[str]:
    """The answer as a sentence, then its evidence."""
    text = answer.answer or "not measured here"
    measure = [f"to measure it: {answer.command}"] if answer.command else []
    return [f"{figures.capitalised(text)}.", *answer.evidence, *measure]
