"""`tune --resume`: the candidates that an earlier run tried are not tried again."""

from crosspath.base.errors import CrosspathError
from crosspath.base.records import Run
from crosspath.base.tuning import TuneResult
from crosspath.engine.session import Session
from crosspath.engine.suites import conditions
from crosspath.storage.runs import RUN_FILE, load

_WORTH_A_RETRY = ("not_run", "timeout", "crashed")


def earlier_rows(session: Session) -> list[TuneResult]:
    """The run's environment has to be complete by now."""
    folder = session.settings.out
    if not (session.settings.resume and folder and (folder / RUN_FILE).exists()):
        return []
    earlier = load(folder)
    before, now = (_conditions(run) for run in (earlier, session.run))
    if differing := [key for key in now if before.get(key) != now[key]]:
        raise CrosspathError(
            f"the run in {folder} cannot be resumed: it has another {differing[0]}.",
            "Repeat its command on the same kind of machine, or leave --resume out.",
        )
    rows = [row for row in earlier.results if _is_finished(row)]
    for row in rows:
        row.chosen, row.confirmed, row.search_ms, row.exported, row.folder = (
            False,
            False,
            None,
            [],
            None,
        )
    return rows


def _is_finished(row: TuneResult) -> bool:
    is_untimed = row.status == "ok" and row.took_effect and row.latency_ms is None
    return row.status not in _WORTH_A_RETRY and not is_untimed


def _conditions(run: Run) -> dict[str, object]:
    tuning = run.environment.get("tuning", {})
    return conditions(run) | {
        "model": tuning.get("model"),
        "version of the model's files": tuning.get("sources"),
        "value of --allow-error": tuning.get("allow_error"),
        "value of --for": tuning.get("for"),
        "set of calls": tuning.get("calls"),
        "use of --to": tuning.get("exports"),
    }
