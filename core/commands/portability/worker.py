"""Takes a model out of PyTorch by each route, and runs nothing."""

from collections.abc import Callable

from torch.export import ExportedProgram

from crosspath.base.errors import reason_for
from crosspath.commands.portability.records import Lowerings, TryLowerings
from crosspath.paths.export import flatten
from crosspath.paths.onnx.export import describe_as_onnx
from crosspath.paths.xla.export import describe_as_stablehlo
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import LoadedModel


def try_lowerings(context: WorkerContext, request: TryLowerings) -> Lowerings:
    loaded = LoadedModel(context, request.artifacts)
    workload = loaded.workload
    workload.train = False
    routes: dict[str, Callable[[ExportedProgram], str]] = {
        "onnx": lambda program: describe_as_onnx(program, loaded.target),
        "stablehlo": lambda program: describe_as_stablehlo(
            program, workload, ("cpu", "cuda", "rocm")
        ),
        "tpu": lambda program: describe_as_stablehlo(program, workload, ("tpu",)),
    }
    try:
        program, _ = flatten.export(workload, workload.inputs, loaded.target)
    except Exception as error:
        return dict.fromkeys(routes, (False, reason_for(error)))
    found = Lowerings()
    for name, route in reversed(routes.items()):  # ONNX last, since it moves the weights
        try:
            found[name] = True, route(program)
        except Exception as error:
            found[name] = False, reason_for(error)
    return found
