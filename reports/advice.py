"""The sentences under a table: what to use, and what went wrong."""

from collections.abc import Sequence

from crosspath.base import stats
from crosspath.base.records import RunResult
from crosspath.base.text import listing
from crosspath.reports.kernel_words import bound

_ALIKE = 1.001
_TROUBLE = {
    "wrong": "gave a wrong answer",
    "unverified": "could not be verified",
    "unsupported": "cannot run this model",
    "failed": "failed",
    "crashed": "crashed",
    "timeout": "timed out",
    "not_run": "did not run",
}


def advise(rows: Sequence[RunResult]) -> str:
    sentences = (_what_to_use, _doubt, _what_bounds, _what_went_wrong, _wrong_alike)
    return " ".join(filter(None, (sentence(rows) for sentence in sentences)))


def _doubt(rows: Sequence[RunResult]) -> str:
    """With one of its cores taken, a pool of spinning threads can lose a factor of ten."""
    timed = [row for row in rows if row.latency_ms]
    if timed[1:] and any(row.disturbed for row in timed):
        return "Other work disturbed the timing, so run it again before you rely on that."
    return ""


def _what_bounds(rows: Sequence[RunResult]) -> str:
    rated = [row for row in rows if row.status == "ok" and row.latency_ms and not row.quantize]
    if not rated:
        return ""
    # Where nothing beats eager, the advice is about eager.
    if not any(row.versus_eager == "faster" for row in rated):
        rated = [row for row in rated if row.is_eager] or rated
    fastest = min(rated, key=lambda row: row.latency_ms.median if row.latency_ms else 0)
    return f"On {fastest.path} the model is {bound(fastest)}." if fastest.bound_by else ""


def _what_to_use(rows: Sequence[RunResult]) -> str:
    # A quantised row gives other answers, so choosing one is the reader's call.
    rows = [row for row in rows if not row.quantize]
    eligible = [row for row in rows if row.status == "ok" and row.latency_ms and row.took_effect]
    if not eligible:
        return "No path can be recommended: none was both verified and timed."
    if len(eligible) == 1:
        only = "the only path that qualifies" if len(rows) > 1 else "but nothing was set beside it"
        return f"{'Use' if len(rows) > 1 else 'Verified'} {eligible[0].path}, {only}."
    eager = next((row for row in eligible if row.is_eager), None)
    winners = [row for row in eligible if row.versus_eager == "faster"] if eager else eligible
    if not winners:
        return "Use eager: no verified path is clearly faster."
    best = min(winners, key=lambda row: row.latency_ms.median if row.latency_ms else 0)
    tied = [row.path for row in winners if row is not best and not _beats(best, row)]
    tie = f" ({listing(tied)} {'ties' if len(tied) == 1 else 'tie'} with it)" if tied else ""
    if eager is None or best.speedup is None:
        return f"Use {best.path}{tie}: it is the fastest verified path."
    break_even = (
        f", with break-even after {best.payback_calls:,} calls" if best.payback_calls else ""
    )
    return f"Use {best.path}{tie}: {best.speedup.median:.2f}× eager's speed{break_even}."


def _beats(row: RunResult, other: RunResult) -> bool:
    ratio = stats.speedup(row.samples_ms, other.samples_ms, bool(row.interleaved))
    return stats.verdict(ratio) == "faster"


def _what_went_wrong(rows: Sequence[RunResult]) -> str:
    clauses = [
        f"{listing(paths)} {trouble}"
        for status, trouble in _TROUBLE.items()
        if (paths := [row.path for row in rows if row.status == status])
    ]
    if hollow := [row.path for row in rows if row.status == "ok" and not row.took_effect]:
        clauses.append(f"{listing(hollow)} did not fully take effect")
    return f"Note that {'; '.join(clauses)}." if clauses else ""


def _wrong_alike(rows: Sequence[RunResult]) -> str:
    traced = [row for row in rows if row.compiles and not row.quantize]
    errors = [row.error for row in traced if row.status == "wrong" and row.error]
    compilers = {row.compiler for row in traced}
    if len(compilers) < 2 or len(errors) < len(traced) or max(errors) > _ALIKE * min(errors):
        return ""
    return "They are wrong by the same amount, so the model probably acts otherwise when traced."
