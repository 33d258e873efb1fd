"""Every option of every function takes effect, or is refused."""

import sys
import threading
from functools import partial

import numpy
import pytest
import torch

import crosspath
from crosspath.commands.check.assertions import Assertions
from crosspath.engine.jobs import Job
from crosspath.engine.options import OPTIONS, Settings
from crosspath.runtime import machine
from crosspath.runtime.pool import WorkerPool

# These have to reach a worker, in its case.
FOR_WORKERS = {
    "paths": "torch:eager",
    "device": "cuda:7",
    "dtype": "float16",
    "autocast": True,
    "quantize": "int8",
    "train": True,
    "ranks": 2,
    "params": {"seq": 3},
    "inputs": "x.npz",
    "submodule": "part",
    "random_weights": True,
    "trust_remote_code": True,
    "compile_options": {"dynamic": True},
    "threads": 77,
    "tolerance": 0.5,
    "seed": 5,
}
# These have to be read by the parent.
FOR_THE_PARENT = {
    **dict.fromkeys(
        ("cold", "locate", "stress", "all_trials", "warm_cache", "resume", "progress"),
        True,
    ),
    "jobs": 3,
    "steps": 2,
    "seconds": 0.1,
    "timeout": 99,
    "memory": 9,
    "cache": "c",
    "out": "o",
    "shard": "1/1",
}
NAMED = ["run", "breaks", "check", "shapes", "kernels", "fusion", "portability", "survey"]
NAMED += ["reduce", "generate", "tune", "export"]
ASSERTIONS = ["assert_no_breaks", "assert_no_recompiles", "assert_matches_baseline"]


class Spawned(BaseException):
    pass


def function_for(name, root, model="hf:org/model"):
    module, x = torch.nn.Linear(2, 2), torch.ones(2)
    if name == "target":
        return partial(crosspath.kernels, model, target="sm_90")
    if name == "tune":
        return partial(crosspath.tune, model, budget=1)
    if name == "export":
        return partial(crosspath.export, model, to="ship", paths="inductor")
    if name == "compare":
        return partial(crosspath.compare, module, x)
    if name.startswith("assert"):
        given = [x] if name == "assert_no_recompiles" else x
        return lambda **options: getattr(Assertions("t", root, False), name)(
            module, given, **options
        )
    return partial(getattr(crosspath, name), model)


def test_these_are_all_the_options():
    assert {*FOR_WORKERS, *FOR_THE_PARENT} == set(OPTIONS)


@pytest.mark.parametrize("name", [*NAMED, "target", "compare", *ASSERTIONS, "assert_paths_agree"])
def test_an_option_for_workers_reaches_one_or_is_refused(project, monkeypatch, name):
    def cases_sent(**options):
        sent = set()

        def spawn(pool, request, folder=None):
            sent.add(repr(request.case).replace(request.case.spec.source, ""))
            if not type(request).__name__.endswith(("Case", "Group", "Builder")):
                raise Spawned

        def ask(*_):
            # The paths' workers are started on a thread, while the model is being built.
            for thread in set(threading.enumerate()) - before:
                if threading.current_thread() in before and "Executor" in thread.name:
                    thread.join(5)
            raise Spawned

        before = set(threading.enumerate())
        monkeypatch.setattr(Job, "ask", ask)
        monkeypatch.setattr(WorkerPool, "spawn", spawn)
        with pytest.raises(Spawned):
            function_for(name, project.root)(**{"jobs": 99} | options)
        return sent

    monkeypatch.setattr(
        machine, "versions", lambda packages: {}
    )  # slow, and asked for hundreds of times
    numpy.savez("x.npz", x=numpy.ones(2))
    plain = cases_sent()
    for option, value in FOR_WORKERS.items():
        if option == "paths" and name in ("tune", "export"):  # they start after the build
            continue
        try:
            assert cases_sent(**{option: value}) != plain, option
        except crosspath.CrosspathError as error:
            assert OPTIONS[option].spelled(option) in str(error) or "no setting" in str(error)


@pytest.mark.parametrize("name", [*NAMED, "target"])
def test_a_part_that_the_model_lacks_is_never_passed_over(project, name):
    """Having reached a worker, an option could still be ignored there."""
    project.model("net.py", "def forward(self, x): return x.sin()")
    model = "llama-model" if name == "generate" else "net.py"
    with pytest.raises(crosspath.CrosspathError, match=r"--submodule|no\.such\.part"):
        function_for(name, project.root, model)(submodule="no.such.part")


# With each, the cheapest path that has a use for all of the function's options.
PATHS = {
    **dict.fromkeys(("run", "kernels", "fusion", "reduce"), "torch:eager"),
    "shapes": "eager",
    "export": "onnx",
    "tune": "eager",
    "breaks": None,
    "target": None,
}


@pytest.mark.parametrize("name", PATHS)
def test_an_option_for_the_parent_is_read_or_refused(project, monkeypatch, name):
    project.model(
        "net.py", "def forward(self, x): return x.sin()", more="calls = lambda: [build()[1]]"
    )
    taken, read = [], set()
    monkeypatch.delenv("CROSSPATH_CACHE")
    for option, value in FOR_THE_PARENT.items():
        with pytest.raises(crosspath.CrosspathError, match=r"no file|does not go with") as caught:
            function_for(name, project.root, "absent.py")(**{"out": "o", option: value})
        taken += [option] if "no file" in str(caught.value) else []

    def spy(settings, attribute):
        if sys._getframe(1).f_code.co_name not in (
            "_environment",
            "<dictcomp>",
            "replace",
            "_replace",
        ):
            read.add(attribute)
        return object.__getattribute__(settings, attribute)

    monkeypatch.setattr(Settings, "__getattribute__", spy)
    on_cpu = {} if name == "target" else {"device": "cpu"}
    paths = {"paths": PATHS[name]} if PATHS[name] else {}
    function_for(name, project.root, "net.py")(**paths, **on_cpu)
    assert taken and set(taken) - read == set()


def test_a_stored_run_takes_no_option_that_would_change_it(project):
    project.write("run.json", "{}", prelude="")
    with pytest.raises(crosspath.CrosspathError, match="--dtype does not go with a stored run"):
        crosspath.fusion("run.json", dtype="float16")


def test_a_compile_option_that_no_path_would_read_is_refused(project):
    with pytest.raises(crosspath.CrosspathError, match="none of these paths uses"):
        crosspath.run("mlp", paths="eager,onnx", compile_options={"dynamic": True})
