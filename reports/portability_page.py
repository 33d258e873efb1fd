"""The answers of `portability`, each with its evidence."""

from crosspath.records import Run
from crosspath.reports import figures
from crosspath.reports.document import Block, Bullets, Heading, Paragraph


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    for title, (row, *_) in figures.by_workload(run.results).items():
        blocks.append(Heading(title))
        for answer in row.answers:
            said = answer.answer or "not measured here"
            measure = [f"to measure it: {answer.command}"] if answer.command else []
            blocks += [
                Paragraph(f"{answer.question} {said[0].upper()}{said[1:]}."),
                Bullets([*answer.evidence, *measure]),
            ]
        blocks += [Paragraph(text[0].upper() + text[1:]) for text in row.warnings]
    return blocks + figures.footer(run, ("torch", "triton", "onnxruntime", "jax"))
