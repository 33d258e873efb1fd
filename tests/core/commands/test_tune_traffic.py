"""`tune` on calls of many shapes: the mix that is timed, and padding to buckets."""

import itertools
import random

import pytest
import torch

from crosspath.base.stats import strata
from crosspath.commands.tune.model import study
from crosspath.commands.tune.planner import Planner, has_many_shapes
from crosspath.commands.tune.pool import CandidatePool
from crosspath.commands.tune.ranking import Ranking
from crosspath.commands.tune.records import TuneResult
from crosspath.commands.tune.worker.traffic import best_buckets
from crosspath.engine.knobs import SearchContext
from crosspath.engine.options import read_options
from crosspath.engine.path_registry import known_paths
from crosspath.engine.prepare import prepare_with_calls
from crosspath.engine.session import open_session
from crosspath.records.artifacts import ModelTraits, Traffic
from crosspath.records.case import Case, ModelSpec
from planted_rows import row_of

# Its length may be padded, since it has a mask. Its batch may not, since it is centred.
NET = """
    import time

    class Net(nn.Linear):
        def forward(self, x, mask):
            time.sleep(0 if torch.compiler.is_exporting() or x.shape[1] < 20 else 0.02)
            h = super().forward(x) * mask[..., None]
            pooled = h.sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
            centred = pooled - pooled.mean(0)
            return {"each": h, "pooled": centred.tanh()}

    def call(batch, length):
        return torch.randn(batch, length, 4), torch.ones(batch, length)

    def build():
        return Net(4, 4).eval(), call(2, 3)

    def calls():
        return [call(2, 3), call(3, 5), *[call(2, 30)] * 8]
"""


def test_the_best_buckets_are_those_of_a_full_search():
    draw = random.Random(0)
    for count in (1, 2, 3, 3, 4):
        sizes = {draw.randint(1, 99): draw.randint(0, 9) for _ in range(9)}

        def padded(buckets, sizes=sizes):
            return sum(n * min(b for b in buckets if b >= size) for size, n in sizes.items())

        others = itertools.combinations(sizes, count - 1)
        least = min(padded([*some, max(sizes)]) for some in others)
        found = best_buckets(sizes, count)
        assert padded(found) == least and len(found) <= count


def test_strata_stand_for_the_calls_as_they_came():
    assert strata({"a": 1, "never": 0, "b": 3}, 4) == {"a": 0.25, "b": 0.75}
    assert strata({0: 600} | dict.fromkeys(range(1, 201), 1), 4) == {0: 0.75, 101: 0.25}


def search_context(case, traits, exports=False):
    default = row_of(TuneResult, model="m", path="inductor", device=case.device, dtype="float32")
    return SearchContext(case, "float32", traits, False, False, exports, lambda: default)


def test_the_mix_is_timed_and_only_harmless_padding_is_tried(project, quiet_machine):
    file, paths = project.write("net.py", NET), known_paths()
    settings = read_options({"device": "cpu", "progress": False})
    with open_session("tune", settings) as session:
        (spec,) = settings.specs("net.py")
        default = settings.case(spec, paths["inductor"], "cpu")
        artifacts = prepare_with_calls(session, spec, (), False)
        study(session, artifacts, default)
        traffic = artifacts.traits.traffic
        planner = Planner([], search_context(default, artifacts.traits), Ranking())
        pool = CandidatePool(session, artifacts, default, None, False, None)
        wanted = [("eager", []), ("onnx", ["buckets=2"])]
        plain, padded = (pool.add(planner.candidate(paths[name], own)) for name, own in wanted)
        for job in (plain, padded):
            pool.verify(job)
        pool.time([plain], 0.1, lambda: False)
    line = project.line_of("net.py", "pooled.mean(0)")
    assert traffic.unpadded == [f"x [0]: the result depends on the padding, from net.py:{line} on"]
    assert traffic.mix == {0: 0.1, 1: 0.1, 2: 0.8} and plain.row.latency_ms.median >= 16
    assert (padded.row.status, padded.row.buckets) == ("ok", {"x [1]": [5, 30]})
    assert padded.row.peak_memory_bytes is not None
    names = {}
    exec(file.read_text(), names)
    (model, args), other = names["build"](), names["call"](2, 17)
    exec(padded.row.snippet, given := {"model": model, "args": args, "kwargs": {}})
    got = [torch.as_tensor(each) for each in given["fast"](other[0], mask=other[1])]
    torch.testing.assert_close(got, list(model(*other).values()))


@pytest.mark.parametrize("shapes, first", [(3, "captured"), (500, "buckets=8+captured")])
def test_with_many_shapes_a_cuda_graph_is_tried_only_on_buckets(shapes, first):
    inductor = known_paths()["inductor"]
    traits = ModelTraits(traffic=Traffic(shapes=shapes, buckets={1: (), 8: ()}))
    many_shapes = has_many_shapes(traits.traffic, in_program=False)
    case = Case(ModelSpec("m", "file", "m.py"), inductor, "cuda", many_shapes=many_shapes)
    at = search_context(case, traits)
    assert Planner([inductor], at, Ranking()).opening()[1].label == f"inductor+{first}"


@pytest.mark.parametrize("exports, first", [(False, "inductor"), (True, "onnx")])
def test_each_path_has_a_turn_before_any_has_a_second(exports, first):
    paths = [known_paths()[name] for name in ("inductor", "onnx", "xla")]
    at = search_context(
        Case(ModelSpec("m", "file", "m.py"), paths[0], "cuda"), ModelTraits(), exports
    )
    planner = Planner(paths, at, Ranking())
    opening = [candidate.label for candidate in planner.opening()]
    assert opening[0] == first and set(opening[:3]) == {"inductor", "onnx", "xla"}
    failed = at.default()
    failed.status = "failed"
    later = planner.proposals({planner.candidate(paths[0], []): failed})
    assert [each.candidate.label for each in later] == ["onnx", "xla", "inductor+submodules"]
