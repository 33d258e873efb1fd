"""The sentence for each notice. A warning casts doubt on a figure, and a note only explains."""

from collections.abc import Callable, Mapping, Sequence

from crosspath.base.notices import Notice
from crosspath.base.text import listing, plural, some_of

# A template for the notice's figures, or a function of them.
Wording = str | Callable[..., str]


def axes_in_words(axes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(own)}" for name, own in axes.items())


def _disturbed(cores: float = 0, gpu_percent: int = 0) -> str:
    if gpu_percent:
        return f"disturbed: the GPU was {gpu_percent}% busy before this run began"
    return f"disturbed: other processes kept {cores:.1f} cores busy during timing"


def _keeps_state(state: list[str]) -> str:
    more = f" and {len(state) - 4} more" if state[4:] else ""
    return f"the model keeps state between calls: {', '.join(state[:4])}{more}"


def _same_draws(weights: int) -> str:
    checked = f", and are checked against their own forward pass on {plural(weights, 'weight')}"
    return (
        "it is judged on a second compile, which takes eager's random numbers. The timed kernels "
        f"may draw their own{checked if weights else ''}"
    )


def _export_limits(limits: list[str], most: int = 8) -> str:
    more = [f"and {len(limits) - most} more in manifest.json"] if limits[most:] else []
    return f"its loader raises unless: {'; '.join([*limits[:most], *more])}"


def _exportable(shares: dict[str, float], complete: bool, command: str) -> str:
    named = [f"{name} ({share:.0%})" for name, share in shares.items()]
    more = f" and {len(named) - 4} more" if named[4:] else ""
    return (
        f"submodules that take {'' if complete else 'at least '}{sum(shares.values()):.0%} of "
        f"eager's time do export: {', '.join(named[:4])}{more}. To run one: {command}"
    )


def _obstacle(line: str | None, kind: str, detail: str, fix: str | None, inputs: int) -> str:
    what = _OBSTACLES[kind].format(detail)
    tried = f"It gives eager's results on {plural(inputs, 'input')}, and gets export past the line"
    cure = f"Write `{fix}`. {tried}" if fix else "No fix was found"
    return f"export stops at {line or 'a line that is not known'}: {what}. {cure}"


_OBSTACLES = {
    "branch": "a condition on a tensor's value, `{}`",
    "check": "a check of a tensor's value, `{}`",
    "number": "`{}` makes a Python value of a tensor",
    "size": "the size that `{}` gives depends on values, and a later line needs to know it",
    "fake": "the op {} does not say what shape it returns",
    "other": "{}",
}
WARNINGS: dict[str, Wording] = {
    "path-warning": "{text}",
    "disturbed": _disturbed,
    "in-turn": "the paths ran in turn, so their timings were not interleaved: together they need "
    "an estimated {needed_gb:.1f} GB of {memory}, and {free_gb:.1f} GB is free",
    "generation-settings": lambda names: (
        f"decoding is plain greedy, without the checkpoint's {', '.join(names)}, so its own "
        "generate() may write another text"
    ),
    "training-mode": "the module is in training mode; call .eval() on it if you mean inference",
    "eager-raises": "eager raises {error}, and so a path that returns a value is wrong",
    "eager-overflows": "eager gives NaN or infinity in {output}, where the reference is finite",
    "trials-failed": "it could not be tried on other inputs: {why}",
    "steps-failed": "it could not be judged step by step, or on eager's random numbers: {why}",
    "steps-stopped": "the steps ended before step {step}: {why}",
    "steps-on-example": "each step took the example, since forward() does not take calls()",
    "steps-in-doubt": "in {count} of the steps a value could not be judged, first {why}",
    "weights-fixed": "no optimiser took its steps: this path holds its own copy of the weights",
    "own-backward-unchecked": "the timed backward pass was not checked against its own forward "
    "pass: {why}",
    "shares-memory": "{output} lies in {owner}, and eager's does not. No call changes that, but "
    "if you write to one, you change the other",
    "script-passes": "the script does not show the fault on its own, so the fault needs something "
    "that the model's code or crosspath sets up",
    "script-imports": "the script imports {file}, since the fault was not shown without that code",
    "out-of-budget": "shrinking stopped after {seconds:g} s (--budget), so it may get smaller yet",
    "cache-copied": "it copies its cache on each step: its kernels write {megabytes:.2g} MB "
    "in whole layers' keys or values",
    "outputs-lacking": lambda names: (
        f"the file has no {listing(names)}, so it does less than the model, and the rest is judged"
    ),
    "unsteady": "its time varied too much from round to round for a ratio",
    "ranks-wait": "there are more ranks than threads, so ranks wait for a core",
    "nothing-compiled": "nothing was compiled",
    "recompile-limit": "{functions} hit the recompile limit after {compiles} compiles, on the "
    "guard {guard}; later calls that fail the guards run uncompiled",
    "no-python": "no Python was seen to start. One that is given -I, -E or -S, or another "
    "PYTHONPATH, or that runs in a container or on another host, cannot be watched",
    "no-torch": "{python} has no torch, so there was nothing to watch",
    "compile-disabled": "torch.compile is turned off by {variable}=1",
    "all-left-to-torch": "{left} ops still run in PyTorch's own kernels, where eager runs {eager}",
    "no-cudagraphs": "CUDA graphs did not take effect: {why}",
    "some-cudagraphs": "CUDA graphs did not take effect for part of the model: {why}",
    "not-frozen": "freezing did not take effect: Inductor did not run that pass",
    "no-matvec": "`matvec` did not take effect: no linear layer has an input of one row",
    "not-filled": "`filled` did not take effect: no attention has a few queries and a boolean mask",
    "not-autotuned": "autotuning did not take effect: no op had candidate kernels to time",
    "libraries-unknown": "the profiler could not confirm that no library kernel ran",
    "libraries-left": "the profiler still saw library kernels: {kernels}",
    "list-stops": "the list stops at {place}, which needs a tensor's values; with no GPU there "
    "are none",
    "eager-ops-unlisted": "ops that its graph breaks leave to eager are not listed",
    "exported-without-cudnn": "jax.export cannot keep a call to cuDNN, so this row and its files "
    "have attention in plain ops",
}
NOTES: dict[str, Wording] = {
    "path-note": "{text}",
    # The model.
    "random-weights": "the weights are random, made from the config",
    "random-vision-weights": "the weights are random, with none left at zero, and batch norms "
    "are fitted to random images",
    "missing-weights": "weights that the checkpoint lacks are random: {names}",
    "own-inputs": lambda file, given, kept: (
        f"inputs from {file}: {given}" + (f"; as built: {kept}" if kept else "")
    ),
    "submodule": "this is only the submodule {name}, on the inputs that the model first gives it",
    "exportable": _exportable,
    "obstacle": _obstacle,
    "obstacles-end": lambda count, exports, fixed: (
        f"more may stop export after {'these' if count > 1 else 'this'}"
        if not exports
        else f"{'with the fixes' if fixed else 'once it is past those lines'}, it exports"
    ),
    "dropout-off": "dropout is turned off, so that gradients can be checked",
    "unquantised": "{left} of {of} linear layers are not quantized, because of their sizes",
    "quantised": "its error against the original model is {error:.1e}. The verdict holds the path "
    "to the quantized model",
    "keeps-state": _keeps_state,
    "changes-objects": lambda names: (
        f"a call changes the argument {', '.join(names)}, which is put back before each call"
    ),
    "changes-inputs": "the model changes its inputs in place",
    # How far it can be checked.
    "other-reference": "the reference is {name}",
    "shape-by-rounding": "the reference for {output} is eager, since rounding decides its shape",
    "empty-outputs": "every output is empty, so only shapes and dtypes are checked",
    "eager-not-finite": "eager itself gives {values}; an ok row gives the same",
    "same-draws": _same_draws,
    "steps-flipped": "in {count} of the steps it was off, and right once the weights were nudged, "
    "as when rounding flips a ReLU",
    "other-calls": "{count} of the {of} items of calls() have other shapes or arguments, and were "
    "not tried; `crosspath shapes` sends them",
    "trials-left-out": "{count} more of the trials' inputs were left out, to save time; "
    "--all-trials tries them",
    # How it ran.
    "warm-caches": "the compilers' caches are kept, so code may come from an earlier run, and "
    "compile times may be warm",
    "machine-files-built": "its compile time includes {seconds:.1f} s for a C++ header and a probe "
    "of the CPU, which belong to the machine",
    "machine-files-kept": "its compile time leaves out a C++ header and a probe of the CPU, which "
    "are kept for this machine; --cold counts them",
    "gpu-ranks": "{ranks} ranks have a GPU each; kernels and memory are one rank's",
    "cpu-ranks": "{ranks} ranks share the row's threads ({threads}); kernels are one rank's, and "
    "memory is that of all",
    "compiled-parts": lambda parts: (
        f"the model has compiled {some_of([part or 'itself' for part in parts])}, so it was "
        "traced as it is, with no torch.compile around it"
    ),
    "inductor-options-unused": "Inductor's settings have no effect here: no kernel is compiled",
    "recompiled": "compiled again when a guard failed: {guards}",
    "left-to-torch": WARNINGS["all-left-to-torch"],
    "memory-not-apart": "its memory includes the compiler's own, which this path cannot set apart",
    "plan-cut-short": "the budget cut its plan short, so fewer modules may do; raise --budget",
    "extracted": lambda count, folder: (
        f"wrote {plural(count, 'kernel')} to {folder}, to run, edit and give to `crosspath run "
        "--replace-kernels`"
    ),
    "not-extracted": "not extracted, as they take a workspace or a grid of their own: {numbers}",
    "replaced": lambda files: f"it runs {listing(files)} in place of Inductor's own",
    "dynamo-preloaded": "loading the model imported Dynamo, so its first call does not",
    "cache-grows": "it copies its cache on each step, to make room for the new token",
    "frozen": "weights are constants, folded into the compiled code",
    "no-cudnn-attention": "its attention is not cuDNN's, which builds a plan for each new shape; "
    "that gains only until the shapes come again",
    "upcasts": "upcasts {dtype} to float32 for {ops}",
    "no-libraries": "the profiler saw no library kernel in {launches} launches",
    "shared-compile": "its compile time is that of the row whose graph it shares",
    "from-a-file": "{how}",
    "noise": "the sound is random noise; give --prompt FILE.wav for speech",
    "encoder": "the encoder is compiled on this path too, and is part of the first token's time",
    # What was exported.
    "no-loop": "there is no generate.py, as the model has no tokenizer that is whole in one "
    "tokenizer.json",
    "export-narrowed": (
        "its loader keeps to the range of your calls' sizes, since trying others ended in: {reason}"
    ),
    "export-limits": _export_limits,
    "inferred-axes": lambda axes: (
        f"the inputs look like tokens, so these dimensions are dynamic: {axes_in_words(axes)}; "
        "calls() or --sweep would name the sizes instead"
    ),
    # With --target.
    "generated-only": "generated for {chip} as on an {example}, and not run",
    "assembled-only": "the source was generated for sm_{generated_as} and only assembled for "
    "{chip}; a ROCm build of torch may choose other kernels and libraries",
    "assumed-attention": "assumed: attention is torch's {ops} op",
    "assumed-block-sizes": "assumed: the first block sizes that Inductor would time, and no "
    "padded matmuls",
}
# These have no sentence, because a row's other fields say it, or only programs need it.
FACTS = (
    "kernel-refused",
    "file-refused",
    "autocasts",
    "not-built",
    "dtype-unsupported",
    "memory-estimated",
    "hub-revision",
    "own-backward-wrong",
)


def sentence(notice: Notice) -> str:
    wording = WARNINGS.get(notice.code) or NOTES[notice.code]
    return (wording if callable(wording) else wording.format)(**notice.figures)
