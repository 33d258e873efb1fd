"""A file beside the model: its inputs and outputs are matched with the model's by their names."""

import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from crosspath.base.errors import Unsupported, UnsupportedDtype, describe
from crosspath.base.notices import notice
from crosspath.models.workload.tree import tensors
from crosspath.models.workload.workload import Effects, to_outcome
from crosspath.paths.contract import Compiled, Facts, Inputs, Outcome, Target, Workload
from crosspath.paths.eager import TorchCallable
from crosspath.paths.files.formats import ModelFile, open_file, read_manifest
from crosspath.paths.io_spec import identifier, make_io_spec
from crosspath.runtime.protocol import Failure

CAPABILITIES = {
    "compiler": "file",
    "file_suffixes": (".onnx", ".pt2"),
    "trains": False,
    "no_ranks": "a file is not split, so it cannot take --ranks",
}
KNOBS = ()


class File(Compiled):
    def __init__(self, workload: Workload, target: Target, file: ModelFile) -> None:
        state, own = file.state(), workload.state()
        if workload.effects != Effects() and state is None:
            raise Unsupported(
                "the model changes its state or its inputs, and only an export's folder says how "
                "a file carries those"
            )
        if state and not (len(state) == len(own) and all(map(_is_same, state, own))):
            raise Unsupported("it starts from another state than the model, as an empty cache does")
        self._workload, self._target, self._file = workload, target, file
        self._names = self._match_inputs()
        self._outputs: dict[str, str] | None = None

    def bind(self, inputs: Inputs) -> Any:
        given = self._by_name(inputs)
        if missing := [name for name in self._names if name not in given]:
            raise Unsupported(f"the file needs {', '.join(missing)}")
        if more := self._untaken(inputs, self._names):
            raise Unsupported(f"the file has no input for {', '.join(more)}")
        return self._file.bind({name: given[name] for name in self._names})

    def call(self, bound: Any) -> Any:
        return self._file.call(bound)

    def read(self, raw: Any) -> Outcome:
        made = self._file.read(raw)
        if self._outputs is None:  # not sooner, or eager's call would count as compiling
            self._outputs = self._match_outputs(made)
        return to_outcome([(name, made[port]) for name, port in self._outputs.items()])

    def reset(self) -> None:
        self._file.reset()

    def facts(self) -> Facts:
        facts = Facts(notices=[notice("from-a-file", how=self._file.note)])
        if self._lacking:
            facts.notices.append(notice("outputs-lacking", names=self._lacking))
        return facts

    def _by_name(self, inputs: Inputs) -> dict[str, Any]:
        """Each argument, and each tensor inside one, as it is written and as an export names it."""
        named = dict(self._workload.named_inputs(inputs)) | self._workload.arguments(inputs)
        return {identifier(name, ()): value for name, value in named.items()} | named

    def _untaken(self, inputs: Inputs, names: Iterable[str]) -> list[str]:
        given = self._by_name(inputs)
        taken = {id(tensor) for name in names for tensor in tensors(given.get(name))}
        named = zip(self._workload.input_names(inputs), inputs.tensors(), strict=True)
        return [name for name, tensor in named if id(tensor) not in taken]

    def _match_inputs(self) -> list[str]:
        inputs = self._workload.inputs
        in_order = [*self._workload.arguments(inputs)]
        names = [
            name or (in_order[at] if at < len(in_order) else f"argument {at + 1}")
            for at, name in enumerate(self._file.inputs)
        ]
        if not self._by_name(inputs).keys() >= set(names) or self._untaken(inputs, names):
            raise _mismatch("takes", names, self._workload.input_names(inputs))
        return names

    def _match_outputs(self, made: dict[str, Tensor]) -> dict[str, str]:
        """By name. If no name matches, by their order, or a single one by its shape."""
        eager = TorchCallable(self._workload, self._target, self._workload.module)
        own = eager.read(eager.call(eager.bind(self._workload.inputs.fresh())))
        eager.reset()
        values = {name: value for name, value in own.items() if isinstance(value, Tensor)}
        example = Workload(self._workload.module, self._workload.inputs, [], self._workload.effects)
        ports = make_io_spec(example, [own]).observed
        found = {name: port for name, port in ports.items() if port in made}
        alike = [
            name for name, x in values.items() if [x.shape] == [y.shape for y in made.values()]
        ]
        if not found and len(made) in (len(values), len(alike)):
            found = dict(zip(values if len(made) == len(values) else alike, made, strict=True))
        if not found or any(name not in found and not name.startswith("output") for name in ports):
            raise _mismatch("gives", made, ports.values())
        for name, port in found.items():
            if made[port].is_floating_point() and made[port].dtype != values[name].dtype:
                raise UnsupportedDtype(
                    f"the file gives {port} as {made[port].dtype}, and the model as "
                    f"{values[name].dtype}"
                )
        self.unjudged = own.keys() - found.keys()
        self._lacking = [port for name, port in ports.items() if name not in found]
        return found


def prepare(workload: Workload, target: Target) -> Compiled:
    if workload.train:
        raise Unsupported("a file only runs inference; it has no backward pass")
    target.enter("compile")
    file = Path(target.variant).expanduser()
    try:
        if file.is_dir() and read_manifest(file)["kind"] == "torch":
            fast = runpy.run_path(str(file / "loader.py"))["load"](workload.module)
            return TorchCallable(workload, target, fast)
        opened = open_file(file, target)
    except Unsupported:
        raise
    except Exception as error:
        raise _refusal(f"it could not be opened: {describe(error)}") from error
    return File(workload, target, opened)


def _is_same(stored: Tensor, own: Tensor) -> bool:
    return stored.shape == own.shape and stored.equal(own.to("cpu", stored.dtype))


def _mismatch(verb: str, in_file: Iterable[str], in_model: Iterable[str]) -> Failure:
    theirs, ours = (", ".join(names) or "nothing" for names in (in_file, in_model))
    return _refusal(f"the file {verb} {theirs}; the model {verb} {ours}")


def _refusal(why: str) -> Failure:
    return Failure("unsupported", "compile", why, notice=notice("file-refused"))
