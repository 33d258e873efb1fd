"""`--resume`: taking a run up again after an interruption."""

from collections.abc import Sequence

from crosspath.base.errors import CrosspathError
from crosspath.base.files import stamp
from crosspath.engine.jobs import Job, Row
from crosspath.engine.session import Session
from crosspath.records.artifacts import ModelInfo
from crosspath.records.run import Run
from crosspath.storage.runs import RUN_FILE, load

# These do not change what a row means.
_FREE_TO_CHANGE = ("jobs", "timeout", "memory_gb")
_OF_A_SEARCH = {
    "model": "model",
    "sources": "version of the model's files",
    "max_memory_bytes": "--max-memory",
    "allow_error": "value of --allow-error",
    "for": "value of --for",
    "calls": "set of calls",
    "exports": "use of --to",
}
WORTH_A_RETRY = ("timeout", "crashed")


def resume_run(session: Session, jobs: Sequence[Job[Row]], sweep: object) -> list[Job[Row]]:
    """Gives the run its rows, the finished ones of an earlier run among them. Returns the rest."""
    run = session.run
    run.environment |= {
        "finished": [],
        "sources": {},
        "sweep": None if sweep is None else repr((sweep,)),
    }
    names = list(dict.fromkeys(job.row.model for job in jobs))
    if earlier := run_to_resume(session):
        for name in (name for name in names if name in earlier.environment.get("finished", ())):
            sources = earlier.environment.get("sources", {}).get(name)
            rows = [row for row in earlier.results if row.model == name]
            if sources is None or any(stamp(file) != known for file, known in sources.items()):
                session.progress.say(f"{name} may have been edited, so it is run again")
            elif not any(row.status in WORTH_A_RETRY for row in rows):
                run.environment["finished"].append(name)
                run.environment["sources"][name] = sources
                run.results += rows
    waiting = [job for job in jobs if job.row.model not in run.environment["finished"]]
    run.results = sorted(
        [*run.results, *(j.row for j in waiting)], key=lambda r: names.index(r.model)
    )
    return waiting


def run_to_resume(session: Session) -> Run | None:
    """The new run's environment has to be complete by now."""
    folder = session.settings.out
    if not (session.settings.resume and folder and (folder / RUN_FILE).exists()):
        return None
    earlier = load(folder)
    before, now = _conditions(earlier), _conditions(session.run)
    if differing := [key for key in now if before.get(key, now[key]) != now[key]]:
        raise CrosspathError(
            f"the run in {folder} cannot be resumed: it has another {differing[0]}.",
            "Repeat its command on the same kind of machine, or leave --resume out.",
        )
    return earlier


def mark_finished(session: Session, model: ModelInfo) -> None:
    if "finished" in (environment := session.run.environment):
        environment["finished"].append(model.spec.name)
        environment["sources"][model.spec.name] = model.sources
    session.save()


def _conditions(run: Run) -> dict[str, object]:
    environment = run.environment
    hardware, settings = environment.get("hardware", {}), environment.get("settings", {})
    tuning = environment.get("tuning", {})
    return {
        "command": run.command,
        "set of package versions": environment.get("versions"),
        "processor": [hardware.get("cpu"), *(gpu["name"] for gpu in hardware.get("gpus", ()))],
        "set of compiler variables": environment.get("variables"),
        "seed": environment.get("seed"),
        "sweep": environment.get("sweep"),
        **{f"value of {k}": value for k, value in settings.items() if k not in _FREE_TO_CHANGE},
        **{name: tuning.get(key) for key, name in _OF_A_SEARCH.items()},
    }
