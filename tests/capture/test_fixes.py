"""Each piece of advice is applied here, and has to remove what it was given for."""

import logging
import math
import warnings

import pytest
import torch
from torch import nn

from crosspath.capture.breaks.costs import makes_host_wait
from crosspath.capture.breaks.kinds import KINDS, classify
from crosspath.capture.breaks.recompiles import _RULES
from crosspath.capture.breaks.tracing import Tracing
from crosspath.capture.internals.compile_options import dynamo_set_by
from crosspath.capture.internals.dynamo_hooks import Stop, registry
from crosspath.records.breaks import costliest_first, with_cost

pytestmark = pytest.mark.filterwarnings("ignore")
LOGGER = logging.getLogger("model")
LSTM, CELL, LINEAR = nn.LSTM(4, 4), nn.LSTMCell(4, 4), nn.Linear(4, 4)
X = torch.ones(3, 4)


def seen(program, **options):
    torch.compiler.reset()
    with Tracing(**options) as tracing:
        program()
    return tracing


def compiled(function, **options):
    return torch.compile(function, backend="eager", **options)


def traced(function):
    return seen(lambda: compiled(function)(X))


def guarded(say):
    return lambda x: (None if torch.compiler.is_compiling() else say(x), x.sin())[1]


def prints(x):
    print(x)
    return x.sin()


def warns(x):
    warnings.warn("w")  # noqa: B028
    return x.sin()


def checks(x):
    if x.isnan().any():
        raise ValueError("nan")
    return x.sin()


def steps(x):
    (loss := LINEAR(x).sum()).backward()
    return loss.detach()


def cells(x, state=None):
    for row in x:
        state = CELL(row, state)
    return state


@torch.library.custom_op("fixes::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + len(open(__file__).name)  # noqa: PTH123


opaque.register_fake(torch.empty_like)
# The kind, the code that breaks, and that code after each fix that is advised.
REWRITES = [
    ("deliberate", lambda x: (torch._dynamo.graph_break(), x.sin()), [lambda x: x.sin(), opaque]),
    (
        "data-dependent-branch",
        lambda x: x.sin() if x.sum() > 0 else x.cos(),
        [
            lambda x: torch.where(x.sum() > 0, x.sin(), x.cos()),
            lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        ],
    ),
    (
        "data-dependent-branch",
        checks,
        [lambda x: (torch._assert_async(~x.isnan().any(), "nan"), x.sin())],
    ),
    (
        "tensor-to-python",
        lambda x: x[: x[0, 0].long().item()].sum(),
        [lambda x: (x * (torch.arange(3) < x[0, 0])[:, None]).sum()],
    ),
    ("data-dependent-shape", lambda x: x[x > 0].sum(), [lambda x: x.where(x > 0, 0).sum()]),
    ("print-or-log", prints, [guarded(print)]),
    ("print-or-log", warns, [guarded(warnings.warn)]),
    ("print-or-log", lambda x: (LOGGER.info("m"), x.sin()), [guarded(LOGGER.info)]),
    ("recurrent-module", lambda x: LSTM(x.sin())[0], [cells]),
    ("autograd-call", steps, [torch.func.grad(lambda x: x.sin().sum()), lambda x: LINEAR(x).sum()]),
    ("module-construction", lambda x: nn.Parameter(x.sin()) + x, [lambda x: LINEAR.bias + x]),
    ("untraceable-call", lambda x: x + len(open(__file__).name), [opaque]),  # noqa: PTH123, SIM115
]


@pytest.mark.parametrize("kind, broken, fixed", REWRITES, ids=[case[0] for case in REWRITES])
def test_each_rewrite_and_each_setting_removes_its_break(kind, broken, fixed):
    found = traced(broken).breaks()[0]
    assert found.kind == kind and found.torch_id and "torch._check" not in found.fix
    for rewritten in fixed:
        after = traced(lambda x: rewritten(x))  # noqa: B023
        assert (after.breaks(), after.graphs) == ([], 1)
    if found.setting:
        with dynamo_set_by([found.setting]):
            assert traced(broken).breaks() == []
        assert traced(broken).breaks()


def test_testing_for_a_condition_removes_the_break_of_raising():
    def program(function):
        with pytest.raises(KeyError):
            compiled(function)(X, {})

    (found,) = seen(lambda: program(lambda x, table: x.sin() + table["a"])).breaks()
    assert found.kind == "exception"
    assert not seen(lambda: compiled(lambda x, t: x + t["a"] if "a" in t else x)(X, {})).breaks()


def test_a_construct_from_torchs_registry_goes_when_its_result_is_passed_in():
    (found,) = traced(lambda x: x + len(sorted([x, x + 1], key=torch.sum))).breaks()
    assert (found.kind, found.message) == ("unsupported-python", "sort with non-constant keys")
    assert not seen(lambda: compiled(lambda x, n: x + n)(X, 2)).breaks()


def test_no_break_in_torchs_registry_is_other():
    frame = next(iter(traced(checks).attempts)).stops[0].stack
    kinds = [classify(Stop(frame, name, "resumed", [])) for name in registry()]
    assert len(kinds) > 300 and "other" not in {kind.name for kind in kinds}


def test_the_optimisers_breaks_are_torchs_and_go_when_it_steps_outside():
    optimiser = torch.optim.SGD(LINEAR.parameters(), 0.1)

    def inside(x):
        optimiser.step()
        optimiser.zero_grad()
        return x.sin()

    found = traced(inside).breaks()
    assert [(b.kind, b.library) for b in found] == [("optimiser", "torch")] * 2
    assert "Remove the request" not in found[0].fix and "optimizer.py" in found[0].origin
    assert not seen(lambda: (compiled(LINEAR)(X), optimiser.step(), optimiser.zero_grad())).breaks()


def test_compiling_the_submodules_removes_a_break_inside_torch():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1)
    x, mask = X[None], nn.Transformer.generate_square_subsequent_mask(3)
    (found,) = seen(lambda: compiled(lambda x: encoder(x + 1, mask=mask))(x)).breaks()
    assert found.library == "torch" and "submodules" in found.fix
    encoder.layers[0].compile(backend="eager")
    after = seen(lambda: encoder(x, mask=mask))
    # In torch 2.11, .compile() on one of torch's own modules compiles nothing.
    assert after.breaks() == [] and (after.graphs == 1 or torch.__version__ < "2.14")


def test_a_break_that_costs_a_loop_comes_first_with_its_backward_ops():
    weight = torch.randn(256, 256, requires_grad=True)

    def looped(x):
        for _ in range(3):
            x = x @ weight
            print(end="")
        return x

    def model(x):
        x = x.sin() * x.sum().item()
        return looped(x).tanh().sum()

    tracing = seen(lambda: compiled(model)(weight).backward(), count_ops=True)
    costs = tracing.meter.take_costs()
    ranked = costliest_first(
        with_cost(b, [costs[tracing.files[b.file], b.line]]) for b in tracing.breaks()
    )
    # Three matmuls, and two for the gradients of each, and two sums of those of the weight.
    assert [(b.kind, b.ops_outside_graphs) for b in ranked] == [
        ("print-or-log", 11),
        ("tensor-to-python", 1),
    ]
    assert ranked[0].time_ms > 0 and ranked[0].host_waits in (None, 0)


def test_the_backward_pass_of_a_graph_is_not_outside_it():
    tracing = seen(lambda: compiled(lambda x: LINEAR(x).tanh())(X).backward(X), count_ops=True)
    outside, ops = tracing.op_counts()
    assert ops > 4 and outside <= 2  # adding to .grad


def test_the_ops_that_make_the_host_wait_for_a_device():
    aten, far = torch.ops.aten, X.to("meta")
    for op, args, kwargs, result, waits in [
        (aten._local_scalar_dense.default, (far,), {}, 1.0, True),
        (aten._local_scalar_dense.default, (X,), {}, 1.0, False),
        (aten.nonzero.default, (far,), {}, far, True),
        (aten.index.Tensor, (far, [far.bool()]), {}, far, True),
        (aten.index.Tensor, (far, [far.long()]), {}, far, False),
        (aten._to_copy.default, (far,), {}, X, True),
        (aten._to_copy.default, (far,), {"non_blocking": True}, X, False),
        (aten._to_copy.default, (far,), {}, far, False),
        (aten.cos.default, (far,), {}, far, False),
    ]:
        assert makes_host_wait(op, args, kwargs, result) == waits, (op, kwargs)


@pytest.mark.gpu
def test_a_break_that_makes_the_host_wait_says_so():
    def model(x):
        x = x.sin() * x.sum().item()
        x = torch.compiler.disable(torch.cos)(x)
        return x + 1

    x = X.cuda()
    tracing = seen(lambda: compiled(model)(x), count_ops=True)
    assert [cost.host_waits for _, cost in sorted(tracing.meter.take_costs().items())] == [1, 0]


def with_learning_rate(rate):
    optimiser = torch.optim.SGD(LINEAR.parameters(), rate)
    schedule, step = (
        torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5),
        compiled(optimiser.step),
    )
    for _ in range(3):
        LINEAR(X).sum().backward()
        step()
        schedule.step()


def called(function, *calls, **options):
    function = compiled(function, **options)
    return [function(*call) if type(call) is tuple else function(call) for call in calls]


def in_modes(switch, stance="default"):
    model = compiled(dropout := nn.Sequential(nn.Dropout(), LINEAR))
    model(X)
    with switch(dropout), torch.compiler.set_stance(stance):
        model(X)


def evaluating(module):
    module.eval()
    return torch.enable_grad()


def with_hook(early):
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda *_: None)
    function = compiled(lambda x: layer(x))
    for is_early in (True, False):
        if is_early == early:
            layer.register_forward_hook(lambda *_: None)
        function(X)


def sine(x):
    return x.sin()


def scaled(x, by):
    return x * by


def rows(*counts):
    return [torch.ones(count, 4) for count in counts]


WIDE, NARROW = nn.Linear(4, 8), nn.Linear(4, 2)
# The kind, a program that recompiles, and that program after the fix.
RECOMPILES = [
    (
        "learning-rate",
        lambda: with_learning_rate(0.1),
        lambda: with_learning_rate(torch.tensor(0.1)),
    ),
    (
        "value-after-break",
        lambda: called(lambda x: x * math.floor(x.sum().item()), X, X + 1),
        lambda: [y.item() for y in called(lambda x: x.sum(), X, X + 1)],
    ),
    (
        "smaller-batch",
        lambda: called(sine, *rows(8, 5)),
        lambda: called(sine, *rows(8, 5), dynamic=True),
    ),
    ("shape", lambda: called(sine, *rows(5, 8)), lambda: called(sine, *rows(5, 8), dynamic=True)),
    (
        "shape",
        lambda: called(sine, *rows(5, 1), dynamic=True),
        lambda: called(sine, *rows(5, 2), dynamic=True),
    ),
    (
        "train-eval",
        lambda: in_modes(lambda _: torch.no_grad()),
        lambda: in_modes(lambda _: torch.no_grad(), "force_eager"),
    ),
    ("train-eval", lambda: in_modes(evaluating), lambda: in_modes(evaluating, "force_eager")),
    (
        "global-state",
        lambda: in_modes(lambda _: torch.autocast("cpu")),
        lambda: in_modes(lambda _: torch.enable_grad()),
    ),
    (
        "layout",
        lambda: called(sine, X, X.T.contiguous().T),
        lambda: called(sine, X, X.T.contiguous().T.contiguous()),
    ),
    (
        "tensor-type",
        lambda: called(sine, X, X.double()),
        lambda: called(sine, X, X.double().float()),
    ),
    (
        "python-number",
        lambda: called(scaled, (X, 2), (X, 3)),
        lambda: called(scaled, (X, torch.tensor(2)), (X, torch.tensor(3))),
    ),
    (
        "length",
        lambda: called(sum, [X], [X, X, X]),
        lambda: called(lambda x: x.sum(0), *rows(2, 3), dynamic=True),
    ),
    (
        "python-value",
        lambda: called(lambda x, s: x + len(s), (X, "a"), (X, "b")),
        lambda: called(lambda x, s: x + len(s), (X, "a"), (X, "a")),
    ),
    (
        "python-type",
        lambda: called(lambda x, y: x + (1 if y is None else y), (X, None), (X, X)),
        lambda: called(scaled, (X, X + 0), (X, X + 1)),
    ),
    (
        "new-object",
        lambda: called(lambda x, f: f(x), (X, torch.sin), (X, torch.cos)),
        lambda: called(lambda x, f: f(x), (X, torch.sin), (X, torch.sin)),
    ),
    ("hooks", lambda: with_hook(early=False), lambda: with_hook(early=True)),
    (
        "module-size",
        lambda: called(lambda m, x: m(x), (WIDE, X), (NARROW, X)),
        lambda: called(lambda x: (WIDE(x), NARROW(x)), X, X),
    ),
    (
        "backend",
        lambda: [torch.compile(sine, backend=lambda g, _: g)(X) for _ in "ab"],
        lambda: called(sine, X, X),
    ),
]


@pytest.mark.parametrize("kind, before, after", RECOMPILES, ids=[case[0] for case in RECOMPILES])
def test_each_fix_removes_its_recompile(kind, before, after):
    again = seen(before).explained_recompiles()[0]
    assert again.kind == kind and again.stall_s > 0 and "{" not in again.cause, again
    assert seen(after).explained_recompiles() == []


def test_dynamic_shapes_are_not_advised_for_a_batch_of_one():
    (again,) = seen(lambda: called(sine, *rows(8, 1))).explained_recompiles()
    assert again.kind == "smaller-batch" and "even with dynamic=True" in again.fix


def test_every_kind_has_its_fix_tried():
    assert {rule[1] for rule in _RULES} <= {case[0] for case in RECOMPILES}
    tried = {case[0] for case in REWRITES} | {"exception"}
    assert {kind.name for kind in KINDS} == tried
