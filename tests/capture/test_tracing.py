"""Dynamo is hooked through private names, and these tests fail when one of them moves."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from crosspath.base.errors import CrosspathError
from crosspath.capture.breaks.tracing import Tracing
from crosspath.capture.internals import patching
from crosspath.capture.internals.compile_options import CompileOptions
from crosspath.capture.sites import site_at

LOGGER = logging.getLogger("model")


def trace(function, *calls, **options):
    torch.compiler.reset()
    options, calls = CompileOptions(options), calls or [(torch.ones(3, 4),)]
    with torch.no_grad(), options.applied(), Tracing(count_ops=True) as tracing:
        compiled = options.compile(function, "eager")
        for args in calls:
            compiled(*args)
    return tracing


@torch.compiler.disable
def opted_out(x):
    return x + 1


def branch(x):
    if x.sum() > 0:  # here
        x = x.cos()
    return x.sin()


def scalar(x):
    return x[: x.sum().long().item()].sin()  # here


def selection(x):
    return x.sin().nonzero() + 1  # here


def printing(x):
    print(x.sin())  # here
    return x.cos()


def logs(x):
    LOGGER.warning("%s", x.sin())  # here
    return x.cos()


def disabled(x):
    return opted_out(x.sin()).cos()  # here


def foreign_call(x):
    return x.sin() + len(open(__file__).name)  # here  # noqa: PTH123


def in_loop(x):
    for _ in range(3):
        x = x.sin()
        if x.sum() > 99:  # here
            break
    return x


def in_try(x):
    x = x.sin().cos()
    try:
        print()  # here
    finally:
        x = x + 1
    return x.tanh()


@pytest.mark.parametrize(
    "function, kind, cost",
    [
        (branch, "data-dependent-branch", "resumed"),
        (scalar, "tensor-to-python", "resumed"),
        (selection, "data-dependent-shape", "resumed"),
        (printing, "print-or-log", "resumed"),
        (logs, "print-or-log", "resumed"),
        (disabled, "deliberate", "resumed"),
        (foreign_call, "untraceable-call", "resumed"),
        (in_loop, "data-dependent-branch", "nothing_compiled"),
        (in_try, "print-or-log", "rest_skipped"),
    ],
)
def test_each_kind_of_break_is_found_once_with_its_line_and_cost(function, kind, cost):
    tracing = trace(function)
    (found,) = tracing.breaks()
    assert (found.kind, found.cost, found.function) == (kind, cost, function.__name__)
    assert "# here" in found.source and found.fix
    assert (tracing.graphs == 0) == (cost == "nothing_compiled")


def test_a_break_reached_through_many_frames_is_one_site_at_the_innermost():
    def outer(x):
        return branch(branch(x + 1) + 1) * branch(x)

    assert [(found.function, found.cost) for found in trace(outer).breaks()] == [
        ("branch", "resumed")
    ]


def test_a_break_inside_torch_is_blamed_on_the_line_that_called_it():
    lstm = nn.LSTM(4, 4)

    def recurrent(x):
        return lstm(x.sin())[0]  # here

    (found,) = trace(recurrent).breaks()
    assert "# here" in found.source and found.kind == "recurrent-module"


def test_a_model_that_is_one_of_torchs_modules_has_no_line_to_blame():
    torch.compiler.reset()
    # In a thread no frame is the user's, as in a worker.
    with Tracing() as tracing, ThreadPoolExecutor(1) as thread:
        thread.submit(torch.compile(nn.LSTM(4, 4), backend="eager"), torch.ones(3, 4)).result()
    why = tracing.why_nothing_compiled()
    assert "(recurrent-module) made Dynamo skip the whole model" in why and ".py" not in why


def test_ops_are_counted_inside_and_outside_graphs():
    assert trace(lambda x: x.sin().cos().view(-1)).op_counts() == (0, 2)
    tracing = trace(disabled)
    assert tracing.op_counts() == (1, 3)
    assert [part.function for part in tracing.uncompiled()] == ["opted_out"]


def test_the_users_own_settings_decide_what_breaks():
    assert trace(selection, capture_dynamic_output_shape_ops=True).breaks() == []
    with pytest.raises(CrosspathError, match="Give a number"):
        CompileOptions({"recompile_limit": "many"})


def test_recompiles_name_their_guard_and_the_limit_is_not_a_break():
    calls = [(torch.ones(size),) for size in (2, 3, 4, 5)]
    assert trace(lambda x: x.sin(), *calls, dynamic=True).graphs == 1
    tracing = trace(lambda x: x.sin(), *calls, dynamic=False, recompile_limit=2)
    assert (tracing.graphs, tracing.breaks()) == (2, [])
    assert (
        "size mismatch" in tracing.recompiles[0] and tracing.limit_notice().figures["compiles"] == 2
    )


def test_a_hook_is_undone_and_one_that_moved_says_so():
    from torch._dynamo import convert_frame

    before = convert_frame._compile
    trace(branch)
    assert convert_frame._compile is before
    with (
        pytest.raises(patching.TorchInternalsChanged, match="upgrade"),
        patching.wrapped(convert_frame, "gone", print),
    ):
        pass


def test_a_statement_reads_the_same_however_it_is_formatted(tmp_path):
    (tmp_path / "a.py").write_text("class A:\n  def f(x):\n    if g(x,'a'): return 1\n")
    (tmp_path / "b.py").write_text(
        "class A:\n\n    def f(x):\n"
        '        if g(\n            x,  # why\n            "a",\n        ):\n            return 1\n'
    )
    a, b = site_at(str(tmp_path / "a.py"), 3, "f"), site_at(str(tmp_path / "b.py"), 5, "f")
    assert (a.function, a.statement) == (b.function, b.statement) == ("A.f", "if g(x, 'a'):")


def test_breaks_inside_a_stock_encoder_belong_to_each_line_that_calls_one():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    first, second = (nn.TransformerEncoder(layer, 1).eval() for _ in range(2))

    def encode(x, mask):
        x = first(x + 1, mask=mask)  # here
        x = second(x + 1, mask=mask)  # here
        return x.sin()

    mask = nn.Transformer.generate_square_subsequent_mask(4)
    found = trace(encode, (torch.ones(2, 4, 8), mask)).breaks()
    assert ["# here" in each.source for each in found] == [True, True]
