"""An exported loader gives eager's answer, or raises. The workers' steps run in this process."""

import random
import runpy
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import transformers as hf

from crosspath.base.errors import PathError, Unsupported
from crosspath.commands.export import worker
from crosspath.commands.export.folder import for_export
from crosspath.commands.export.records import Export
from crosspath.engine.model_specs import parse_specs
from crosspath.engine.path_registry import known_paths
from crosspath.records.case import Case
from crosspath.reports.notices import sentence
from crosspath.runtime.requests import (
    Build,
    FindTraits,
    MakeExampleReference,
    MakeReference,
    SendCalls,
    Verify,
)
from crosspath.worker import calls
from crosspath.worker.builder import BuiltModel, build, make_reference
from crosspath.worker.context import WorkerContext
from crosspath.worker.measure import verify
from crosspath.worker.runner import Runner

VOCABULARY = 20
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(20, 4), nn.Embedding(40, 4)
        self.table = nn.Parameter(torch.randn(48, 4))

    def forward(self, ids, mask):
        h = self.tokens(ids) * mask[..., None]
{body}
        return (h * torch.arange(1, h.shape[1] + 1)[:, None]).mean(1)

def build(seq=12):
    torch.manual_seed(0)
    return Net().eval(), (torch.randint(20, (3, seq)), torch.ones(3, seq, dtype=torch.int64))

def calls():
    return [(torch.randint(20, s), torch.ones(s, dtype=torch.int64)) for s in {shapes}]
"""
# For each kind of dependence on a size, lines that change `h`. Lengths 12 and 16 go the same way.
PIECES = {
    "branch": [
        "if h.shape[1] > 30: h = h[:, -30:]",
        "if h.shape[0] == 1: h = h * 2",
        "if h.shape[1] == 1 and h.shape[0] == 1: h = h + 1",
        "if h.shape[1] == 8: h = -h",
        "if h.shape[0] * h.shape[1] > 90: h = h.tanh()",
    ],
    "pad": [
        "if h.shape[1] % 2: h = F.pad(h, (0, 0, 0, 1))",
        "h = F.pad(h, (0, 0, 2, 1), value=1.0)",
    ],
    "slice": ["h = h + self.table[: h.shape[1]]", "h = torch.cat([h[:, 1:], h[:, :1]], 1)"],
    "index": [
        "h = h + self.places(torch.arange(h.shape[1]))",
        "h = h + self.table[ids[:, :1] * 3 - 50]",
        "h = h + self.table.index_select(0, ids[:, 0] - 1 + 2 * mask[:, 0])[:, None]",
        "h = h + h.gather(1, ids[:, :1, None].expand(-1, -1, 4) // 2)",
    ],
}


@pytest.fixture
def export(project):
    """Gives the loader's model, and what the command would say of its limits."""
    (scratch := project.root / "scratch").mkdir()
    (folder := project.root / "ship").mkdir()

    def run(name, path, sweep=None, **params):
        spec = for_export(*parse_specs(name, params))
        case = Case(spec, known_paths()["eager"], threads=torch.get_num_threads())
        building = WorkerContext(case, lambda _: None)
        build(building, Build(("cpu",), scratch / "snapshot", with_calls=True, sweep=sweep))
        built = building.get(BuiltModel)
        traits = calls.find_traits(built, FindTraits(True))
        artifacts = calls.make_example_reference(
            built, MakeExampleReference("cpu", scratch / "example.pt")
        )
        make_reference(built, MakeReference("cpu", reference := scratch / "calls.pt"))
        how = {
            "threads": case.threads,
            "dynamic_dims": bool(traits.dynamic_axes),
            "for_export": True,
        }
        running = WorkerContext(Case(spec, known_paths()[path], **how), lambda _: None)
        results = [verify(running, Verify(artifacts)).status]
        runner = running.get(Runner)
        if traits.labels:
            results += calls.send_calls(runner, SendCalls(reference, traits))[0].records[0].steps
        for result in (result for result in results if result.status not in ("ok", "unverified")):
            raise Unsupported(result.reason)
        request = Export(folder, reference if traits.labels else None, {"device": "cpu"})
        said = " ".join(map(sentence, worker.export(runner, request)))
        load = runpy.run_path(str(folder / "loader.py"))["load"]
        return load() if runner.case.path.uses_torch_export else load, said

    with torch.no_grad():
        yield run
    sys.modules.pop("net", None)


def write_net(project, lines, shapes=((3, 12), (2, 16))):
    body = textwrap.indent("\n".join(lines), " " * 8)
    file = project.write("net.py", NET.format(body=body, shapes=shapes))
    return runpy.run_path(str(file))["build"]()[0]


def output_of(function, *args):
    try:
        result = function(*args)
    except Exception:
        return None
    return numpy.asarray(result["output"] if isinstance(result, dict) else result)


def compare_at_random_sizes(model, loader, path, draw, count):
    """Returns how many calls the loader answered, and how many eager refused."""
    answered = refused = 0
    for _ in range(count):
        batch = draw.choice([1, 1, 2, 3, 5])
        length = draw.choice([1, 2, 8, 31, 41, 50, draw.randint(1, 70), 2 * draw.randint(1, 15)])
        ids = torch.tensor([draw.choices(range(VOCABULARY), k=length) for _ in range(batch)])
        mask = torch.ones_like(ids)
        if draw.random() < 0.2:
            ids[-1, draw.randrange(length)] = draw.choice([-1, -VOCABULARY, VOCABULARY, 10**6])
        if draw.random() < 0.1:
            mask = torch.ones(draw.choice([1, batch]), draw.randint(1, length), dtype=torch.int64)
        expected = output_of(model, ids, mask)
        got = output_of(loader, *(x if path == "inductor:aot" else x.numpy() for x in (ids, mask)))
        refused += expected is None
        if got is not None:
            assert expected is not None, f"a value where eager raises, for {ids} and {mask}"
            numpy.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, err_msg=str(ids))
            answered += 1
    return answered, refused


def random_lines(draw):
    """One of each kind, in any order."""
    return [draw.choice(PIECES[kind]) for kind in draw.sample(sorted(PIECES), len(PIECES))]


@pytest.mark.parametrize("path, seed", [("onnx", 0), ("onnx", 1), ("xla", 3), ("inductor:aot", 4)])
def test_a_loader_never_differs_from_eager_in_silence(project, export, path, seed):
    draw = random.Random(seed)
    model = write_net(project, random_lines(draw))
    loader, _ = export("net.py", path)
    answered, refused = compare_at_random_sizes(model, loader, path, draw, 100)
    assert answered >= 10 and refused >= 10


def test_the_limits_are_printed_and_a_size_of_one_is_taken_only_where_it_is_right(project, export):
    lines = ["if h.shape[1] > 30: h = h[:, -30:]", "if h.shape[1] == 1: h = h * 2"]
    write_net(project, lines)
    loader, said = export("net.py", "onnx")
    for limit in ("ids.shape[1] <= 30", "ids.shape[1] >= 2", "ids is from 0 to 19"):
        assert limit in said
    ones = numpy.ones((1, 31), numpy.int64)
    assert loader(ones[:, :30], mask=ones[:, :30])["output"].shape == (1, 4)
    with pytest.raises(ValueError, match=r"only if ids.shape\[1] <= 30, and ids is \[1, 31]"):
        loader(ones, ones)
    with pytest.raises(IndexError, match="ids is from 0 to 19"):
        loader(-ones[:, :5], ones[:, :5])


def test_a_call_that_takes_another_branch_is_refused_though_a_sweep_leaves_it_out(project, export):
    write_net(project, PIECES["pad"][:1], shapes=[(3, 12), (2, 15)])
    with pytest.raises(Unsupported, match=r"holds only if \(ids.shape\[1] % 2\) == 0"):
        export("net.py", "xla", sweep=[{"seq": 12}, {"seq": 16}])


def test_a_graph_that_is_wrong_at_a_size_that_nobody_named_does_not_ship(project, export):
    write_net(project, ["if not torch.compiler.is_exporting() and h.shape[1] > 99: h = -h"])
    with pytest.raises(PathError, match=r"wrong at a size that nobody named, ids=\[3, 129]"):
        export("net.py", "onnx")


@pytest.mark.parametrize("count, is_taken_apart", [(2, True), (5, False)])
def test_many_axes_that_were_always_equal_have_to_stay_so(project, export, count, is_taken_apart):
    source = f"""
        class Net(nn.Module):
            def forward(self, *layers):
                return sum(each.sum(0) for each in layers)

        def calls():
            return [tuple(torch.randn(n, 2) for _ in range({count})) for n in (3, 5)]

        def build():
            return Net().eval(), calls()[0]
    """
    project.write("net.py", source)
    loader, _ = export("net.py", "onnx")
    equal = [numpy.ones((9, 2), numpy.float32)] * count
    assert output_of(loader, *equal).tolist() == [9 * count] * 2
    assert (output_of(loader, *equal[1:], equal[0][:4]) is not None) == is_taken_apart


@pytest.mark.parametrize(
    "line, message",
    [
        ("self.count += 1; n = self.count // 50", r"self\.count changes from call to call"),
        ("global CALLS; CALLS += 1; n = CALLS // 50", "CALLS changes from call to call"),
        ("n = random.random()", "output differs from run to run in eager"),
    ],
)
def test_python_state_that_a_file_would_freeze_is_refused(project, export, line, message):
    forward = f"def forward(self, x):\n    {line}\n    return x + n"
    project.model("net.py", forward, more="import random\nCALLS = 0")
    with pytest.raises(Unsupported, match=message):
        export("net.py", "onnx")


def test_a_length_that_an_op_fixed_is_put_down_to_that_op(project, export):
    lines = ["h = h.gather(1, torch.zeros_like(h, dtype=torch.int64)) + self.rnn(h)[0]"]
    write_net(project, lines)
    source = (project.root / "net.py").read_text()
    gru = "self.rnn = nn.GRU(4, 4, batch_first=True)\n        self.table ="
    project.write("net.py", source.replace("self.table =", gru), prelude="")
    with pytest.raises(
        Unsupported, match=r"baked in ids.shape\[1] = 12, while it traced gru at net"
    ):
        export("net.py", "onnx")


def test_a_reranker_takes_what_its_tokenizer_gives_by_name(project, export):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    tokenizer = hf.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 24, "initializer_range": 0.5}
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=12, **sizes)).eval()
    for part in (model, tokenizer):
        part.save_pretrained("tiny")
    loader, _ = export("hf:./tiny", "onnx", seq=9)
    for passages in (["c"], ["c d e", "f", "g " * 40]):
        options = {"padding": True, "truncation": True, "max_length": 24, "return_tensors": "pt"}
        given = tokenizer(["a b"] * len(passages), passages, **options)
        expected = model(**given).logits
        numpy.testing.assert_allclose(loader(**given)["logits"], expected, atol=1e-4)
    in_order = (given[name] for name in ("input_ids", "attention_mask", "token_type_ids"))
    numpy.testing.assert_allclose(loader(*in_order)["logits"], expected, atol=1e-4)


def test_a_decoder_starts_empty_writes_the_librarys_text_and_raises_when_full(project, export):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 70, "initializer_range": 0.5}
    config = hf.GPT2Config(vocab_size=40, bos_token_id=None, eos_token_id=None, **sizes)
    (model := hf.GPT2LMHeadModel(config).eval()).save_pretrained("tiny")
    loader, said = export("decode:hf:./tiny", "onnx", seq=3)
    assert "the text has at most 70 tokens" in said
    prompt = torch.tensor([[5, 6, 7, 8, 9]])
    expected = model.generate(prompt, max_new_tokens=65, do_sample=False, pad_token_id=0)[0, 5:]
    for _ in range(2):
        steps = [loader(prompt)["output"], *(loader([[-2]])["output"] for _ in range(65))]
        assert [logits.argmax() for logits in steps[:65]] == expected.tolist()
        with pytest.raises(IndexError, match="at most 70 tokens"):
            loader([[-2]])
        with pytest.raises(RuntimeError, match=r"call reset\(\)"):
            loader(prompt)
        loader.reset()


def test_a_torch_loader_holds_in_any_thread_and_leaves_the_process_as_it_was(project, export):
    project.model("net.py", "def forward(self, x):\n    return self.proj(x)")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        load, _ = export("net.py", "eager")
        torch.set_num_threads(2)
        seen, model = [], torch.nn.Linear(4, 4)
        model.register_forward_hook(lambda *_: seen.append(torch.is_grad_enabled()))
        with torch.enable_grad():
            fast = load(model)
            fast(torch.ones(4))
            ThreadPoolExecutor(1).submit(fast, torch.ones(4)).result()
            assert seen == [False, False]
            assert torch.is_grad_enabled() and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_an_index_inside_a_traced_branch_does_not_ship_until_it_is_moved_out(project):
    forward = """
        def forward(self, ids):
            rows = self.proj.weight[ids]
            return torch.cond(ids.sum() > 0, lambda: {}, lambda: rows.cos(), ())
    """
    for branch, ships in (("self.proj.weight[ids].sin()", False), ("rows.sin()", True)):
        project.model("net.py", forward.format(branch), "torch.arange(3)")
        done = project.cli("export", "net.py", "--paths", "onnx", "--device", "cpu", "--to", "ship")
        assert done.returncode == (0 if ships else 1), done.stdout
        assert ships or "inside torch.cond" in " ".join(done.stdout.split())
