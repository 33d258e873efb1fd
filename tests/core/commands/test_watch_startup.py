"""Where start-up goes, why a cache missed, and what went round the compiled model."""

import copy
import json
import pickle
from dataclasses import replace

import cloudpickle
import pytest
import torch
from torch import nn

import crosspath
from crosspath.capture.internals.compile_phases import Lookup
from crosspath.commands.watch.agent.cache_keys import CacheKeys

# Matmuls alone, so that no C++ is compiled.
PROGRAM = """
import os, sys
x, w = torch.ones(4, 4), torch.ones(4, 4)
BETA = int(sys.argv[1])

@torch.compiler.allow_in_graph
def opaque(x): return x @ x
def inner(x): return x @ w
def healthy(x): return inner(x) @ x
def uncached(x): return w @ x
def changing(x): return torch.addmm(x, x, w, beta=BETA)
def half(x): return opaque(x)

torch.compile(healthy, backend=os.environ.get("BACKEND", "inductor"))(x)
with torch._inductor.config.patch(post_grad_custom_post_pass=lambda graph: None):
    torch.compile(uncached)(x)
torch.compile(changing)(x)
torch.compile(half)(x)
"""


@pytest.fixture(scope="module")
def starts(module_project):
    """A cold start, and a warm one with another constant and one function left to a debugger."""
    module_project.write("start.py", PROGRAM)
    env = {
        "TORCHINDUCTOR_CACHE_DIR": str(module_project.root / "cache"),
    }
    done = []
    for out, flags, beta in (("cold", ["--update"], 2), ("warm", ["--check", "--must-hit"], 3)):
        command = ("--name", "start", "--out", out, *flags, "--", "python", "start.py", beta)
        done.append(module_project.cli("watch", *command, env=env))
    return [crosspath.load(module_project.root / out) for out in ("cold", "warm")], done


def test_each_cache_gives_its_answer_and_its_reason(starts):
    cold, warm = ({s.function: s for s in run.results[0].timeline} for run in starts[0])
    assert "no earlier watched run" in cold["healthy"].cache_reason
    assert {name: [each.state for each in stall.caches] for name, stall in warm.items()} == {
        "healthy": ["hit"],
        "uncached": ["bypass", "bypass"],
        "changing": ["miss", "miss"],
        "half": ["bypass", "hit"],
    }
    assert "custom pass" in warm["uncached"].cache_reason and "opaque" in warm["half"].cache_reason
    for each in warm["changing"].caches:
        now, was = each.reason.split(" where it had ")
        assert "beta = 3" in now and "beta = 2" in was


def test_a_stall_is_shared_out_among_phases_and_functions(starts):
    cold, warm = (run.results[0].timeline[0] for run in starts[0])
    assert {"dynamo", "aot_autograd", "inductor", "cache"} <= cold.phases.keys()
    assert "aot_autograd" not in warm.phases and warm.backend == "inductor"
    assert sum(cold.phases.values()) == pytest.approx(cold.seconds, rel=0.1)
    assert {each.function for each in cold.traced} == {"healthy", "inner"}


def test_the_gate_holds_a_start_to_its_hits_but_not_what_cannot_be_cached(starts):
    (_, warm), (updated, checked) = starts
    assert (updated.returncode, checked.returncode) == (0, 1)
    assert [change.message.split()[0] for change in warm.results[0].changes] == ["changing"]


def test_diff_shows_the_caches_and_fails_only_on_a_new_bypass(starts):
    cold, warm = starts[0]
    assert "healthy was a cache miss, and is now a hit" in str(crosspath.diff(cold, warm))
    assert crosspath.diff(warm, cold).passed
    worse = copy.deepcopy(warm)
    worse.results[0].timeline[0] = replace(worse.results[0].timeline[0], cache="bypass")
    assert not crosspath.diff(warm, worse).passed


@pytest.mark.parametrize(
    "before, now, said",
    [
        (
            "inductor_config[max_autotune]: False",
            "inductor_config[max_autotune]: True",
            "inductor's setting max_autotune is True, and was False",
        ),
        (
            "example_inputs[1]: TensorMetadata(dtype=torch.float32, shape=torch.Size([8, 2]))",
            "example_inputs[1]: TensorMetadata(dtype=torch.float32, shape=torch.Size([9, 2]))",
            "input 1's shape is torch.Size([9, 2]), and was torch.Size([8, 2])",
        ),
        ("torch_version: \x01", "torch_version: \x02", "torch's build differs"),
    ],
)
def test_the_part_of_a_key_that_differs_is_put_in_words(tmp_path, before, now, said):
    for key, line in (("a", before), ("b", now)):
        found = CacheKeys(str(tmp_path)).explain(
            Lookup("inductor", "miss", None, key, [f"[{key}] {line}"]), "f"
        )
    assert found.reason == said


def test_the_gate_fails_when_a_debugging_backend_takes_inductors_place(project):
    def watched(**gate):
        torch.compiler.reset()
        with crosspath.watch(name="block", **gate) as seen:
            torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2))
        return seen

    assert watched(update=True).passed and watched(check=True).passed
    file = project.root / "crosspath-baseline.json"
    assert json.loads(file.read_text())["programs"]["block"]["backends"] == ["aot_eager"]
    file.write_text(file.read_text().replace("aot_eager", "inductor"))
    (change,) = watched(check=True).results[0].changes
    assert change.regression and "is aot_eager, and was inductor" in change.message


class Layer(nn.Module):
    def __call__(self, *args):  # as transformers' layers have
        return super().__call__(*args)

    def forward(self, x):
        return x.sin()


@pytest.mark.parametrize("make", [Layer, lambda: nn.Sequential(nn.Linear(2, 2), Layer())])
def test_calls_that_go_round_the_compiled_model_are_counted(project, make):
    torch.compiler.reset()
    model, x = make(), torch.ones(2)
    with crosspath.watch() as seen:
        model(x)
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        for _ in range(2):
            compiled(x)
        for twin in (make(), copy.deepcopy(model), pickle.loads(cloudpickle.dumps(model))):
            twin(x)
        model.eval()
        for _ in range(3):
            model(x)
    (row,) = seen.results
    assert (row.uncompiled_calls, row.graphs, row.breaks) == (3, 1, [])
    assert "test_watch_startup.py:" in row.uncompiled_modules[0].site
    assert "3 evaluation calls went round the compiled model" in " ".join(str(seen).split())
    assert "_compiled_call_impl" not in vars(type(model))


def test_compiling_in_place_leaves_no_way_round(project):
    torch.compiler.reset()
    model = Layer()
    with crosspath.watch() as seen:
        model.compile(backend="eager")
        model(torch.ones(2))
    assert (seen.results[0].uncompiled_calls, seen.results[0].graphs) == (0, 1)
