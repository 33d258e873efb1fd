"""The `crosspath` fixture. Each assertion runs on a copy of the module, in a worker process."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from crosspath.base.errors import CrosspathError
from crosspath.base.secrets import redact
from crosspath.base.text import plural
from crosspath.commands.breaks.command import TRACING_OPTIONS, trace
from crosspath.commands.check.command import choose_gates, pass_gate, record, settle
from crosspath.commands.check.records import CheckResult
from crosspath.commands.run.command import compare
from crosspath.engine.config import find_config
from crosspath.engine.live import sent_to_workers
from crosspath.engine.options import MODEL, refuse_all_but
from crosspath.engine.session import open_session
from crosspath.records.run import Run
from crosspath.reports.formatting import problem
from crosspath.storage.baseline import editing, read_baseline

Kwargs = Mapping[str, Any] | None


class Assertions:
    def __init__(self, test: str, root: Path, update: bool) -> None:
        self._test, self._update = test, update
        self._root = root
        self._keys: set[str] = set()
        # Differences from the baseline that do not fail, for pytest's summary.
        self.remarks: list[str] = []

    def assert_no_breaks(
        self, module: Any, args: Any = (), kwargs: Kwargs = None, **options: Any
    ) -> None:
        """One call compiles as a whole."""
        __tracebackhide__ = True
        row = self._trace(module, args, kwargs, None, (), options)
        lines = [
            f"{b.file}:{b.line}: {b.source}\n  {b.kind}: {b.fix}" for b in row.trace.breaks or ()
        ]
        if lines:
            raise AssertionError("\n".join([f"{row.model} breaks the graph:", *lines]))
        if not row.trace.graphs:
            raise AssertionError(f"nothing of {row.model} was compiled")

    def assert_no_recompiles(
        self, module: Any, calls: Iterable[Any], *, allow: int = 0, **options: Any
    ) -> None:
        """At most `allow` recompiles over `calls`, each of which is args or (args, kwargs)."""
        __tracebackhide__ = True
        row = self._trace(module, (), None, calls, (), options)
        if not row.trace.graphs:
            raise AssertionError(f"nothing of {row.model} was compiled")
        if len(row.counts.guards) > allow or row.trace.at_recompile_limit:
            count = plural(len(row.counts.guards), "recompile")
            heading = f"{row.model} had {count}; guards that failed:"
            raise AssertionError("\n  ".join([heading, *row.counts.guards, *row.warnings]))

    def assert_matches_baseline(
        self,
        module: Any,
        args: Any = (),
        kwargs: Kwargs = None,
        *,
        calls: Iterable[Any] | None = None,
        name: str | None = None,
        gates: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        """As `crosspath check`. `name` tells apart several modules in one test."""
        __tracebackhide__ = True
        key = redact(f"{self._test} {name}" if name else self._test)
        if key in self._keys:
            raise CrosspathError(
                "this test has used its baseline entry.", "Give each call a name=."
            )
        self._keys.add(key)
        file = find_config(self._root).baseline
        known = read_baseline(file)
        row = self._trace(module, args, kwargs, calls, choose_gates(gates), options)
        settle(
            row, known.tests.get(key) if known else None, self._update, "pytest --crosspath-update"
        )
        if self._update:
            with editing(file) as written:
                record(written.tests, [(key, row)])
        lines = [change.located() for change in row.changes]
        if not row.passed:
            raise AssertionError("\n".join([f"{row.model} differs from {file.name}:", *lines]))
        self.remarks += [f"{key}: {line}" for line in lines]

    def assert_paths_agree(
        self, module: Any, args: Any = (), kwargs: Kwargs = None, **options: Any
    ) -> Run:
        """Every path is `ok`, on the example and on every trial, as by `crosspath.compare`."""
        __tracebackhide__ = True
        options.setdefault("progress", False)
        run = compare(module, args, kwargs, **options | {"all_trials": True})
        if lines := [f"{row.path}: {problem(row)}" for row in run.results if not row.is_correct]:
            raise AssertionError("\n".join(["not every path agrees with the reference:", *lines]))
        return run

    def _trace(
        self,
        module: Any,
        args: Any,
        kwargs: Kwargs,
        calls: Any,
        gates: Sequence[str],
        options: Mapping[str, Any],
    ) -> CheckResult:
        __tracebackhide__ = True
        takes = (MODEL.plus("inputs", "submodule", "train"), *TRACING_OPTIONS)
        refuse_all_but(options, takes, "an assertion on graphs")
        config = find_config(self._root)
        compile_options = {**config.table.compile_options, **(options.get("compile_options") or {})}
        options = {"progress": False, **options, "compile_options": compile_options}
        gate = partial(pass_gate, root=config.root, gates=tuple(gates))
        with (
            sent_to_workers(module, args, kwargs, calls, options) as (specs, settings),
            open_session("check", settings) as session,
        ):
            if len(settings.device) > 1:
                raise CrosspathError(
                    "an assertion on graphs takes one device.", "Make one for each."
                )
            trace(session, specs, CheckResult, gate)
        row: CheckResult = session.run.results[0]
        if row.status != "ok":
            raise AssertionError(f"{row.model} cannot be traced: {problem(row)}")
        return row
