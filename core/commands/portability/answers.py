"""Each question of `portability`, answered from rows that were measured or generated."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from crosspath.analysis.comparability import is_comparable
from crosspath.base import stats
from crosspath.base.stats import Interval
from crosspath.base.text import listing, plural
from crosspath.commands.portability.records import Answer
from crosspath.records.checks import RAN
from crosspath.records.kernels import Kernel
from crosspath.records.measurements import RunResult
from crosspath.records.path_info import DEFAULT_PATH, EAGER
from crosspath.reports import formatting as figures
from crosspath.reports.kernel_format import places
from crosspath.reports.notices import sentence

TRITON_ONLY = "inductor:triton-only"
VENDOR = "vendor libraries"
# The answer gives the last of the first two that has kernels, and the third is evidence.
_ANSWERING = (EAGER, DEFAULT_PATH)
_SHARED_OUT = (*_ANSWERING, "xla")
_VENDORS = ("cuBLAS", "cuDNN", "NCCL")
_FUSED_ATTENTION = re.compile(r"attention|fmha|sdpa", re.IGNORECASE)
ROUTES = {
    "onnx": ("Does it leave PyTorch whole, through ONNX?", "onnx"),
    "stablehlo": ("Does it leave PyTorch whole, through StableHLO?", "xla"),
    "tpu": ("Does it lower for TPU?", ""),
}


class Evidence:
    """`again` is the command that would measure, on a GPU, what needs one."""

    def __init__(
        self,
        rows: Sequence[RunResult],
        generated: Sequence[RunResult],
        routes: Mapping[str, tuple[bool | None, str]],
        again: str,
    ) -> None:
        self._rows = {row.path: row for row in rows}
        self._generated, self._routes, self._again = generated, routes, again
        self._on_gpu = rows[0].device != "cpu"

    def answers(self) -> list[Answer]:
        return [
            self._time_shares(),
            self._cost_of_triton(),
            self._assembly(),
            *map(self._route, ROUTES),
            self._attention(),
            self._precision(),
            self._collectives(),
            *self._serving(),
        ]

    def _time_shares(self) -> Answer:
        answer = Answer(key="time_shares", question="Where does a GPU spend its time?")
        if self._on_gpu:
            for row in self._rows.values():
                if row.listing.kernels and row.path in _SHARED_OUT:
                    shares = answer.figures[row.path] = _shares(row.listing.kernels, "time_ms")
                    answer.evidence.append(f"{row.path}: {_percentages(shares)}")
                    if row.path in _ANSWERING:
                        answer.answer = f"{shares.get(VENDOR, 0):.0%} in {VENDOR} on {row.path}"
        if not answer.answer:
            for row in self._generated[:1]:
                if shares := _shares(row.listing.kernels or [], "flops"):
                    counted = f"of the FLOPs generated for {row.device}, counted and not timed"
                    answer.evidence.append(f"{counted}: {_percentages(shares)}")
        return self._or_unmeasured(answer, DEFAULT_PATH)

    def _cost_of_triton(self) -> Answer:
        answer = Answer(key="triton_only", question="What does it cost to give those libraries up?")
        only, default = self._rows.get(TRITON_ONLY), self._rows.get(DEFAULT_PATH)
        if (
            only
            and default
            and only.is_correct
            and only.timing.latency_ms
            and default.timing.latency_ms
        ):
            ratio = stats.speedup(
                default.timing.samples_ms, only.timing.samples_ms, bool(only.timing.interleaved)
            )
            answer.figures["latency_ratio"] = ratio.median
            answer.answer = _price(only, default, ratio)
            answer.answer += (
                "" if only.compilation.took_effect else ", with some library kernels left"
            )
            answer.evidence = [
                f"{row.path}: {figures.latency(row.timing.latency_ms)} ms"
                + (
                    f", {figures.significant(row.profile.kernel_ms)} in kernels"
                    if row.profile.kernel_ms
                    else ""
                )
                + f", compiled in {figures.seconds(row.compilation.compile_s or 0)}"
                for row in (default, only)
            ]
            proof = only.notice("no-libraries", "libraries-left", "libraries-unknown")
            answer.evidence += [sentence(proof)] if proof else []
        return self._or_unmeasured(answer, TRITON_ONLY)

    def _assembly(self) -> Answer:
        answer = Answer(
            key="assembly", question="Do its Triton kernels assemble for NVIDIA and AMD?"
        )
        verdicts = []
        for row in self._generated:
            if row.listing.kernels is None:
                answer.evidence.append(f"{row.device}: {figures.problem(row)}")
                continue
            triton = [kernel for kernel in row.listing.kernels if kernel.language == "triton"]
            built = [(k.name, k.resources) for k in triton if k.resources]
            spills = [f"{name} ({used.spill_bytes} B)" for name, used in built if used.spill_bytes]
            most = max((used.registers for _, used in built), default=0)
            answer.evidence += [
                f"{row.device}: {len(built)} of {len(triton)} assemble, with at most {most} "
                f"registers; {'spills in ' + listing(spills) if spills else 'no spills'}",
                *row.listing.kernel_notes,
            ]
            verdicts.append(len(built) == len(triton))
        warnings = list(dict.fromkeys(text for row in self._generated for text in row.warnings))
        if verdicts and not any(
            k.language == "triton" for r in self._generated for k in r.listing.kernels or ()
        ):
            answer.answer, answer.evidence = "it has no Triton kernel to assemble", warnings
        elif verdicts and len(verdicts) == len(self._generated):
            in_part = any(row.notice("list-stops") for row in self._generated)
            answer.answer = (
                ("yes, as far as it could be traced" if in_part else "yes")
                if all(verdicts)
                else "no"
            )
            answer.evidence += [*warnings, "generated and not run; for AMD, only assembled"]
        return answer

    def _route(self, key: str) -> Answer:
        (question, path), (passed, detail) = ROUTES[key], self._routes[key]
        answer = Answer(key=key, question=question, evidence=[detail])
        answer.answer = None if passed is None else "yes" if passed else "no"
        if passed is False:
            answer.lines = list(dict.fromkeys(re.findall(r"[^\s(]+\.py:\d+", detail)))
            answer.answer = f"no, blocked at {places(answer.lines)}" if answer.lines else "no"
        elif passed and (row := self._rows.get(path)):
            outcome = "gives the right answer" if row.is_correct else f"is {figures.problem(row)}"
            answer.evidence.append(f"here, {path} {outcome}")
            answer.answer = "yes, but its answer is wrong" if row.status == "wrong" else "yes"
        elif passed:
            answer.evidence.append("lowered only: it was not compiled or run")
        return answer

    def _attention(self) -> Answer:
        answer = Answer(key="attention", question="Does each path fuse its attention?")
        fused = {}
        for label, row in self._labelled():
            found = [k for k in row.listing.kernels or () if _is_fused_attention(k)]
            if row.listing.kernels is not None:
                fused[label if row.generated_only else row.path] = bool(found)
            makers = listing(list(dict.fromkeys(k.library or "Triton" for k in found)))
            said = (
                f"{plural(len(found), 'fused kernel')}, by {makers}" if found else "no fused kernel"
            )
            answer.evidence.append(
                f"{label}: {said if row.listing.kernels is not None else _why_not(row)}"
            )
        ops = (op for _, row in self._labelled() for k in row.listing.kernels or () for op in k.ops)
        if any("attention" in op for op in ops):
            answer.answer = _all_but(fused)
        elif fused:
            answer.answer, answer.evidence = "it calls no attention op", []
        return answer

    def _precision(self) -> Answer:
        first = next(iter(self._rows.values()))
        scheme = next((row.quantize for row in self._rows.values() if row.quantize), None)
        question = f"Does each path have real {scheme or first.dtype} kernels?"
        answer, real = Answer(key="precision", question=question), {}
        for row in (row for row in self._rows.values() if row.quantize == scheme):
            lacks = [sentence(found) for found in row.notices if found.code == "upcasts"]
            if row.status not in RAN or (scheme and row.speedups.low_precision_share is None):
                lacks = [_why_not(row)]
            elif scheme and not row.speedups.low_precision_share:
                lacks = ["its weights are upcast again"]
            # A path that could not export the model has said nothing about its kernels.
            if row.status in RAN or row.notice("dtype-unsupported"):
                real[row.path] = not lacks
            else:
                lacks = ["not known, since it did not run the model"]
            answer.evidence += [f"{row.path}: {text}" for text in lacks]
        answer.answer = f"{_all_but(real)}, on {first.device}" if real else None
        return answer

    def _collectives(self) -> Answer:
        answer = Answer(key="collectives", question="Which collectives does it use?")
        for row in self._rows.values():
            sizes = Counter((c.kind, c.bytes) for c in row.listing.collectives or ())
            if sizes:
                each = (
                    f"{n} × {kind} of {figures.size(size)}" for (kind, size), n in sizes.items()
                )
                answer.evidence.append(f"{row.path}: {listing(list(each))}")
                answer.answer = answer.answer or answer.evidence[-1].partition(": ")[2]
        if not answer.answer and any(row.listing.kernels for row in self._rows.values()):
            answer.answer = "none"
            answer.evidence = ["for a sharded model, --ranks N lists them with their sizes"]
        return answer

    def _serving(self) -> list[Answer]:
        """For a model that counts tokens, such as a decode step."""
        rows = list(self._rows.values())
        if not any(row.timing.tokens_per_s for row in rows):
            return []
        answer = Answer(
            key="serving", question="Which stacks can serve it, at which precision, at what speed?"
        )
        for row in rows:
            precision = row.quantize or row.dtype
            precision += ", upcast to float32" if row.notice("upcasts") else ""
            if row.is_correct and row.timing.tokens_per_s:
                answer.figures[row.path] = {
                    "precision": precision,
                    "tokens_per_s": row.timing.tokens_per_s,
                }
                answer.evidence.append(
                    f"{row.path}: {row.timing.tokens_per_s:,.0f} tokens/s in {precision}"
                )
            else:
                why = (
                    f"{row.findings[0].status} on a trial"
                    if row.status == "ok" and row.findings
                    else _why_not(row)
                )
                answer.evidence.append(f"{row.path}: {why}")
        answer.answer = f"{listing(list(answer.figures)) or 'none'}, on {rows[0].device}"
        return [answer]

    def _labelled(self) -> list[tuple[str, RunResult]]:
        offline = [] if self._on_gpu else self._generated[:1]
        ran = [
            (f"{path} on {row.device}", row) for path, row in self._rows.items() if not row.quantize
        ]
        return [*ran, *((f"inductor for {row.device} (assumed)", row) for row in offline)]

    def _or_unmeasured(self, answer: Answer, path: str) -> Answer:
        if answer.answer is None:
            answer.command = self._again
            if self._on_gpu and (row := self._rows.get(path)):
                answer.evidence.append(f"{path}: {_why_not(row)}")
        return answer


def _price(only: RunResult, default: RunResult, ratio: Interval) -> str:
    """A call that waits for its launches hides what its kernels cost."""
    in_kernels = (
        only.profile.kernel_ms
        and default.profile.kernel_ms
        and only.profile.kernel_ms / default.profile.kernel_ms
    )
    if in_kernels and in_kernels > max(1, ratio.median) * stats.MARGIN:
        return f"{in_kernels - 1:.0%} more time in kernels, hidden here by launch overhead"
    if not (is_comparable(only) and is_comparable(default)):
        return "not known, because the timing was disturbed"
    if stats.verdict(ratio) == "tie" or (
        ratio.median < 1 and (in_kernels or 1) * stats.MARGIN >= 1
    ):
        return "nothing that could be measured"
    side = "more" if ratio.median > 1 else "less"
    return f"{abs(ratio.median - 1):.0%} {side} latency than Inductor"


def _vendor(kernel: Kernel) -> str:
    if kernel.kind == "generated":
        return "generated Triton" if kernel.language == "triton" else "generated code"
    if kernel.library in _VENDORS:
        return VENDOR
    if kernel.library == "custom op":
        return "custom ops"
    if kernel.kind == "copy":
        return "copies"
    return "the framework's own kernels" if kernel.library else "unknown kernels"


def _shares(kernels: Sequence[Kernel], figure: str) -> dict[str, float]:
    sums: dict[str, float] = {}
    for kernel in kernels:
        vendor = _vendor(kernels[kernel.part_of - 1] if kernel.part_of else kernel)
        sums[vendor] = sums.get(vendor, 0) + (getattr(kernel, figure) or 0)
    ranked = sorted(sums.items(), key=lambda item: -item[1])
    return {vendor: part / sum(sums.values()) for vendor, part in ranked if part}


def _percentages(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{share:.1%} in {vendor}" for vendor, share in shares.items())


def _is_fused_attention(kernel: Kernel) -> bool:
    """An unfused matmul is credited with the op too, but is not named for it."""
    holds_it = any("attention" in op for op in kernel.ops)
    return holds_it and bool(_FUSED_ATTENTION.search(kernel.name.partition(" ")[0]))


def _why_not(row: RunResult) -> str:
    return (
        row.missing.get("kernels", "not measured") if row.status == "ok" else figures.problem(row)
    )


def _all_but(passed: Mapping[str, bool]) -> str:
    failing = [label for label, yes in passed.items() if not yes]
    return (
        "yes" if not failing else "no" if len(failing) == len(passed) else f"not {listing(failing)}"
    )
