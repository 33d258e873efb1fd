"""A workload in a sentence, and a machine in a table."""

from typing import Any

from crosspath.base.text import assignments, plural
from crosspath.reports import breaks_page, figures
from crosspath.reports.document import Table
from crosspath.reports.web.layout import Verdict, Workload


def verdict(workload: Workload) -> Verdict:
    rows, command = workload.rows, workload.run.command
    is_good = all(row.status == "ok" for row in rows)
    warnings = figures.remarks(rows, {row.path: row.warnings for row in rows}).items
    if command == "breaks":
        return Verdict(breaks_page.summary(rows[0]), is_good and not rows[0].breaks, warnings)
    if command == "shapes":
        right = sum(row.status == "ok" for row in rows)
        said = f"As shapes change, {right} of {plural(len(rows), 'path')} got every call right"
        said += "".join(f"; {row.path} is {row.status}" for row in rows if row.status != "ok")
    elif command == "portability":
        answers = rows[0].answers
        measured = sum(answer.answer is not None for answer in answers)
        said = f"{measured} of {plural(len(answers), 'question')} on portability answered here"
        said = said if is_good else figures.problem(rows[0])
    elif rows[0].generated_only:
        count = sum(len(row.kernels or ()) for row in rows)
        said = f"{plural(count, 'kernel')} generated, none run"
        said = said if is_good else figures.problem(rows[0])
    else:
        (advice,) = (each for each in workload.run.verdicts if each.workload == workload.title)
        return Verdict(advice.correctness, advice.all_right, warnings, advice.choice)
    return Verdict(f"{said}.", is_good, warnings)


def environment_table(environment: dict[str, Any]) -> Table:
    hardware = environment.get("hardware", {})
    memory = hardware.get("memory_bytes")
    settings = environment.get("settings", {})
    chosen = {key: value for key, value in settings.items() if value}
    chosen |= {key: ",".join(map(str, v)) for key, v in chosen.items() if isinstance(v, list)}
    facts = {
        "system": hardware.get("system"),
        "CPU": hardware.get("cpu"),
        "cores": hardware.get("cores"),
        "memory": memory and figures.size(memory),
        "GPUs": "; ".join(
            f"{gpu['name']}, driver {gpu.get('driver', '?')}" for gpu in hardware.get("gpus", [])
        ),
        "software": ", ".join(f"{k} {v}" for k, v in environment.get("versions", {}).items()),
        "settings": assignments(chosen | {"seed": environment.get("seed")}),
        "allocator": assignments(environment.get("allocator", {})),
    }
    return Table(("what", "as recorded"), [[k, str(v)] for k, v in facts.items() if v], "lw")
