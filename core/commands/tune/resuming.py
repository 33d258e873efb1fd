"""`tune --resume`: the candidates that an earlier run tried are not tried again."""

from crosspath.base.tuning import TuneResult
from crosspath.engine.session import Session
from crosspath.engine.suites import WORTH_A_RETRY, run_to_resume


def earlier_rows(session: Session) -> list[TuneResult]:
    earlier = run_to_resume(session)
    rows = [row for row in earlier.results if _is_finished(row)] if earlier else []
    for row in rows:
        row.chosen = row.confirmed = False
        row.search_ms, row.exported, row.folder = None, [], None
    return rows


def _is_finished(row: TuneResult) -> bool:
    is_untimed = row.status == "ok" and row.took_effect and row.latency_ms is None
    return row.status not in ("not_run", *WORTH_A_RETRY) and not is_untimed
