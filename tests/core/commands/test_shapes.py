import pytest

import crosspath
from crosspath.capture.breaks.recompiles import in_words
from crosspath.engine.flags import sweep_steps
from crosspath.engine.model_specs import parse_specs
from crosspath.worker.sweeps import default_steps, room_for_largest

ROWWISE = """
class Net(nn.Module):
    def forward(self, x):
        return x.sin()

def build(rows):
    return Net().eval(), (torch.randn(rows, 4),)
"""


def each(row, key):
    return [step[key] for step in row["steps"]]


def test_each_strategy_compiles_as_often_as_it_should_and_is_right(project):
    project.write("net.py", ROWWISE)
    rows = project.rows(
        "shapes", "net.py", "--sweep", "rows=1,3,4,3", "--device", "cpu", "--out", "o"
    )
    assert {path: each(row, "compiled") for path, row in rows.items()} == {
        "eager": [False] * 4,
        "inductor:static": [True, True, True, False],
        "inductor": [True, True, False, False],
        "inductor:dynamic": [True, True, False, False],
        "onnx": [True, False, False, False],
        "onnx:dynamic": [True, False, False, False],
        "xla": [True, True, True, False],
        "xla:buckets": [True, True, False, False],
    }
    assert each(rows["onnx"], "status") == ["ok"] + ["unsupported"] * 3
    assert "x.shape[0] = 1" in rows.pop("onnx")["reason"]
    for row in rows.values():
        assert row["status"] == "ok" and row["dynamic_axes"] == {"x": [0]}
        assert row["compiles"] == sum(each(row, "compiled")) and all(each(row, "latency_ms"))
        assert row["stall_s"] == pytest.approx(sum(each(row, "stall_s")))
        is_priced = bool(row["price"]) or row["missing"].get("price") == "the timing was disturbed"
        assert is_priced == (row["strategy"] not in ("none", "static"))
    assert "size mismatch" in each(rows["inductor"], "guard")[1]
    assert " of x changed from " in each(rows["inductor"], "cause")[1]
    assert each(rows["xla"], "guard")[2] == "x is now float32[4, 4]"
    table = crosspath.report("o")
    assert max(map(len, table.splitlines())) <= 100 and "rows=3" in table
    assert len(crosspath.report("o", format="csv").splitlines()) == 1 + 8 * 4


def test_baked_sizes_baked_arguments_and_harmful_padding_are_findings(project):
    calls = """
        def calls():
            return [((torch.ones(n, 4),), {"shift": s}) for n, s in [(3, 1), (3, 2), (4, 1)]]
        """
    project.model(
        "net.py", "def forward(self, x, shift):\n    return x.mean(0) + shift + len(x)", more=calls
    )
    rows = project.rows(
        "shapes", "net.py", "--paths", "onnx:dynamic,xla:buckets", "--device", "cpu"
    )
    assert each(rows["onnx:dynamic"], "status") == ["ok", "wrong", "unsupported"]
    _, argument, size = each(rows["onnx:dynamic"], "reason")
    assert "baked in shift=1" in argument and "baked in x.shape[0] = 3" in size
    assert each(rows["xla:buckets"], "status") == ["unsupported", "unsupported", "ok"]
    assert "padding x to [4, 4] changes the result" in rows["xla:buckets"]["reason"]
    assert [bool(latency) for latency in each(rows["xla:buckets"], "latency_ms")] == [
        False,
        False,
        True,
    ]


def test_calls_past_the_recompile_limit_are_shown_to_run_uncompiled(project):
    project.write("net.py", ROWWISE)
    run = crosspath.shapes(
        "net.py",
        {"rows": [1, 3, 4, 1, 5]},
        paths="inductor:static",
        compile_options={"recompile_limit": 2},
    )
    (row,) = run.results
    assert [step.fell_back for step in row.steps] == [False, False, True, False, True]
    assert row.compiles == 2 and "recompile limit" in row.warnings[0]


def test_a_block_has_a_default_sweep():
    (row,) = crosspath.shapes("bert", paths="eager", params={"dim": 64}).results
    assert [step.label for step in row.steps] == [f"seq={seq}" for seq in (16, 32, 33, 1, 128)]
    assert row.dynamic_axes == {"x": [1], "is_token": [1]}


def test_a_serving_block_gets_a_trace_on_one_cache_that_fits_every_call():
    (row,) = crosspath.shapes(
        "decode", paths="onnx:dynamic", params={"dim": 64}, device="cpu"
    ).results
    assert (row.status, row.reason) == ("ok", None)
    assert row.dynamic_axes == {"x": [0], "positions": [0]}
    assert [step.label for step in row.steps[2:4]] == ["batch=4 context=65", "batch=1 context=200"]


def test_the_serving_trace_and_its_room_leave_alone_what_was_set():
    (spec,) = parse_specs("decode", {"context": 4096, "max_batch": 32})
    steps = default_steps(spec, serving=True)
    assert steps == [{"batch": batch} for batch in (2, 4, 4, 1, 8, 4)]
    assert room_for_largest(spec, [{"batch": 1, "context": n} for n in (3, 9, 5)]) == {
        "max_context": 9
    }


def test_keys_move_together_when_they_can_and_combine_when_they_cannot():
    assert sweep_steps({"a": [1, 2], "b": [3, 4]}) == [{"a": 1, "b": 3}, {"a": 2, "b": 4}]
    assert len(sweep_steps({"a": [1, 2], "b": [3, 4, 5]})) == 6


@pytest.mark.parametrize(
    "model, sweep, message",
    [
        ("mlp", {"sq": [1]}, "Did you mean 'seq'"),
        ("mlp", {"seq": []}, "has no values"),
        ("mlp", {"dim": [8, 16]}, "has other weights"),
        ("decode", {"max_context": [300, 400]}, "has other weights"),
        ("net.py", {}, "has no calls to send"),
    ],
)
def test_a_sweep_that_cannot_be_sent_is_refused(project, model, sweep, message):
    project.write("net.py", ROWWISE)
    with pytest.raises(crosspath.CrosspathError, match=message):
        crosspath.shapes(model, sweep, paths="eager")


def test_a_failed_guard_is_put_in_words():
    assert in_words("2 <= x.size()[1]") == "a size of 1 needs its own compile"
    assert in_words("scale == 2.0") == "scale is a Python number, and it changed from 2.0"
    assert in_words("___unheard_of()") == "___unheard_of()"


def test_a_quantized_model_gets_rows_of_its_own(project):
    flags = ("--quantize", "int8", "--sweep", "seq=2,5", "--set", "dim=32", "--device", "cpu")
    rows = project.rows("shapes", "mlp", *flags, "--paths", "eager")
    assert list(rows) == ["eager", "eager+int8"]
    assert [step["status"] for step in rows["eager+int8"]["steps"]] == ["ok", "ok"]
