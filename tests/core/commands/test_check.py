"""`breaks` and `check`, on a project whose model is edited between runs."""

import codecs
import json
import shutil
from pathlib import Path

import pytest
import torch

import crosspath
from crosspath import CrosspathError
from crosspath.engine.config import find_config
from crosspath.storage.baseline import read_baseline
from marks import needs_later_torch

FORWARD = """
def forward(self, x):
    h = self.proj(x)
    scale = h.sum().item()
    h = h * scale
    return h.tanh()
"""
BASELINE = "crosspath-baseline.json"
REPOSITORY = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def recorded(module_project):
    module_project.model("nets/net.py", FORWARD)
    module_project.write("pyproject.toml", '[tool.crosspath]\nmodels = ["nets/net.py"]', "")
    missing = module_project.cli("check")
    assert missing.returncode == 1 and "it has no baseline" in missing.stdout
    assert module_project.cli("check", "--update").returncode == 0
    return module_project.root


EDITS = {
    "added": FORWARD.replace("    return", "    h = h + h.max().item()\n    return"),
    "swapped": FORWARD.replace("h.sum().item()", "2").replace("h.tanh()", "h + h.max().item()"),
    "in_a_loop": FORWARD.replace("    scale =", "    for _ in range(2):\n        scale ="),
    "moved": FORWARD.replace(
        "    scale = h.sum().item()",
        "    h = h + 1\n\n    scale = (\n        h.sum()\n        .item()  # moved\n    )",
    ),
    "removed": FORWARD.replace(".item()", ""),
    "echoing": FORWARD.replace("    return", "    self.Note()\n    return")
    + "class Note(nn.Module):\n    def __init__(self):\n"
    + "        super().__init__()\n        print()\n",
}


@pytest.fixture(scope="module")
def edited(module_project, recorded, tmp_path_factory):
    """Another checkout, in which each edit is a model that has the recorded entry."""
    project = type(module_project)(tmp_path_factory.mktemp("edited"))
    shutil.copytree(recorded, project.root, dirs_exist_ok=True)
    entries = json.dumps(json.loads((recorded / BASELINE).read_text())["models"])
    models = {}
    for name, forward in EDITS.items():
        project.model(f"nets/{name}.py", forward)
        models |= json.loads(entries.replace("nets/net.py", f"nets/{name}.py"))
    project.write(BASELINE, json.dumps({"format": 1, "models": models}), prelude="")
    return project


@pytest.fixture(scope="module")
def regressed(edited):
    github = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(edited.root)}
    models = (f"nets/{name}.py" for name in ("added", "swapped", "in_a_loop", "echoing"))
    done = edited.cli("check", *models, "--out", "regressed", env=github)
    assert done.returncode == 1
    rows = crosspath.load(edited.root / "regressed").results
    assert not any(row.passed for row in rows)
    return done.stdout, {Path(row.model).stem: row.changes for row in rows}


@pytest.fixture(scope="module")
def unharmed(edited):
    done = edited.cli("check", "./nets/../nets/moved.py", "nets/removed.py")
    assert done.returncode == 0 and "No regression" in done.stdout
    return done.stdout


def test_adding_a_break_of_the_same_kind_fails_and_annotates_its_line(edited, regressed):
    page, line = regressed[0], edited.line_of("nets/added.py", "h.max()")
    assert f"nets/added.py:{line}: new graph break" in page
    assert page.count("::error ") == 4 and page.count("::error file=nets/added.py") == 1
    assert f"\n::error file=nets/added.py,line={line},title=" in page


def test_a_break_that_follows_from_a_new_one_is_no_second_error(edited, regressed):
    (change,) = regressed[1]["echoing"]
    assert change.line == edited.line_of("nets/echoing.py", "print()")
    assert len(change.along_with) == 1 and regressed[0].count("::error file=nets/echoing") == 1


def test_swapping_one_break_for_another_fails(regressed):
    new, gone = regressed[1]["swapped"]
    assert "new graph break" in new.message and gone.message.startswith("fixed: ")


def test_a_known_break_that_now_leaves_code_uncompiled_fails(regressed):
    assert [change.kind for change in regressed[1]["in_a_loop"]] == ["uncompiled"]


def test_moving_and_reformatting_a_break_is_no_regression(unharmed):
    assert "nets/moved.py" in unharmed and unharmed.count("fixed") == 1


def test_removing_a_break_passes_and_says_so(unharmed):
    assert "nets/removed.py: fixed: the graph break in Net.forward" in unharmed


def test_a_model_that_cannot_be_traced_fails_and_is_not_written(project, recorded):
    shutil.copytree(recorded, project.root, dirs_exist_ok=True)
    before = (project.root / BASELINE).read_bytes()
    project.model("nets/net.py", "def forward(self, x):\n    import os\n    os.abort()")
    done = project.cli("check", "--update", "--format", "json")
    (row,) = json.loads(done.stdout)["results"]
    assert (done.returncode, row["status"], row["breaks"]) == (1, "crashed", None)
    assert (project.root / BASELINE).read_bytes() == before


@needs_later_torch("is_exporting() is true under torch.compile")
def test_compiles_kernels_and_export_are_gated(project):
    # Inductor specialises on a float that sets up an op; Dynamo alone compiles this only twice.
    calls = "def calls(): return [(torch.ones(3, 4), low) for low in {}]"
    forward = "def forward(self, x, low):\n    return x.clamp(min=low)"
    project.model("net.py", forward, "torch.ones(3, 4), 0.5", calls.format([0.5, 0.25]))
    (before,) = crosspath.check("net.py", update=True, gates="export,kernels").results
    assert (before.compiles, before.exports, before.kernel_count) == (2, True, 1)
    more = calls.format([0.5, 0.25, 0.75]) + " + [(torch.ones(3, 4).double(), 0.5)]"
    forward += " @ x.T if not torch.compiler.is_exporting() else 1 / 0"
    project.model("net.py", forward, "torch.ones(3, 4), 0.5", more)
    run = crosspath.check("net.py", gates=["export", "kernels"])
    assert "`crosspath check --update net.py --gate export,kernels`" in " ".join(str(run).split())
    assert "the dtype of x changed" in run.results[0].recompiles[-1].cause
    assert "Why net.py recompiles" in str(run)
    # From torch 2.16 the float is an input, and only the new dtype compiles again.
    assert not run.passed and run.results[0].compiles == (3 if torch.__version__ >= "2.16" else 4)
    assert {c.kind for c in run.results[0].changes if c.regression} == {
        "compiles",
        "exports",
        "kernels",
    }


def test_breaks_counts_hits_and_ops_and_compiles_no_kernel(project):
    forward = """
    def step(self, x):
        if x.sum() > 1e9:
            x = x - 1
        return x.sin()

    def forward(self, x):
        return self.step(self.step(self.step(self.proj(x))))
    """
    project.model("net.py", forward)
    (row,) = project.rows(
        "breaks", "net.py", "--device", "cpu", env={"CXX": "/no/such/compiler"}
    ).values()
    (found,) = row["breaks"]
    assert (found["file"], found["line"]) == ("net.py", project.line_of("net.py", "1e9"))
    assert (found["function"], found["hits"], found["source"]) == (
        "Net.step",
        3,
        "if x.sum() > 1e9:",
    )
    assert (row["ops_outside_graphs"], row["ops"]) == (3, 13)


@pytest.mark.parametrize(
    "save",
    [
        lambda t: codecs.BOM_UTF8 + t.encode(),
        lambda t: t.replace("\n", "\r\n").encode(),
        lambda t: t.encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)
def test_the_baseline_and_the_config_read_however_an_editor_saved_them(tmp_path, recorded, save):
    for name in (BASELINE, "pyproject.toml"):
        (tmp_path / name).write_bytes(save((recorded / name).read_text()))
    assert read_baseline(tmp_path / BASELINE) == read_baseline(recorded / BASELINE)
    if save("").startswith(codecs.BOM_UTF16):  # TOML is UTF-8, and pip refuses this file too
        with pytest.raises(CrosspathError, match="not UTF-8"):
            find_config(tmp_path / "below")
    else:
        assert find_config(tmp_path / "below").table.models == ["nets/net.py"]


@pytest.mark.parametrize(
    "name, text, message",
    [
        (
            BASELINE,
            "{\r\n<<<<<<< HEAD\r\n=======\r\n>>>>>>> theirs\r\n}",
            "merge conflict, at line 2",
        ),
        (BASELINE, '{"mine": 1}', "not a crosspath baseline"),
        (BASELINE, '{"format": 2}', "Upgrade crosspath"),
        ("pyproject.toml", "[tool.crosspath]\nmodel = []", "Did you mean 'models'?"),
        ("pyproject.toml", "[tool.crosspath]\nmodels = 3", "Expected `array`"),
    ],
)
def test_a_damaged_baseline_or_config_is_named_and_left_alone(project, name, text, message):
    (project.root / name).write_bytes(text.encode())
    with pytest.raises(CrosspathError, match=message):
        crosspath.check("llama", update=True)
    assert (project.root / name).read_bytes() == text.encode()


def test_a_baseline_from_a_release_opens_whole():
    import msgspec

    file = REPOSITORY / "tests/data/baseline-1.json"
    assert json.loads(msgspec.json.encode(read_baseline(file))) == json.loads(file.read_text())


def test_our_own_gate_covers_every_block_and_tolerates_no_break():
    blocks = [block.name for block in crosspath.list_models() if not block.preset_of]
    known = read_baseline(REPOSITORY / BASELINE).models
    assert find_config(REPOSITORY).table.models == blocks == list(known)
    assert not any(entry.breaks or entry.uncompiled for entry in known.values())


def test_hits_that_could_not_be_counted_are_missing(project):
    forward = """
    def forward(self, x):
        self.count += 1
        if self.count == 1:
            print(x.cos())
        return x.sin()
    """
    project.model("net.py", forward)
    (row,) = crosspath.breaks("net.py", device="cpu").results
    assert [found.hits for found in row.breaks] == [None]


def test_a_training_gate_passes_on_unchanged_code_and_on_a_baseline_that_names_generated_files(
    project,
):
    calls = "def calls(): return [(torch.randn(3, 4),)]"
    project.model(
        "net.py", "def forward(self, x):\n    return self.proj(x).tanh().sum()", more=calls
    )
    assert crosspath.check("net.py", train=True, update=True).passed
    file = project.root / "crosspath-baseline.json"
    stored = json.loads(file.read_text())
    (entry,) = stored["models"].values()
    assert "uncompiled" not in entry
    entry["uncompiled"] = {f"/tmp/gone/inductor/hw/chw{'a' * 49}.py:Runner.call": 1}
    file.write_text(json.dumps(stored))
    (row,) = crosspath.check("net.py", train=True).results
    assert row.passed and not row.changes


@needs_later_torch("compile() does nothing to a layer of torch's own")
def test_breaks_tries_the_fixes_that_need_no_edit_and_ranks_by_cost(project):
    source = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)

        def forward(self, x, mask):
            x = self.encoder(x + 1, mask=mask)
            return x.sin() * x.sum().item()

    def build():
        return Net(), (torch.ones(2, 4, 8), nn.Transformer.generate_square_subsequent_mask(4))
    """
    project.write("net.py", source)
    run = crosspath.breaks("net.py", device="cpu", progress=False)
    (row,) = run.results
    inside, scalar = row.breaks
    assert inside.library == "torch" and inside.ops_outside_graphs > scalar.ops_outside_graphs == 1
    setting, around = (trial for trial in row.settings_tried if trial.is_advised)
    assert setting.removed == [f"net.py:{scalar.line}"] and len(setting.breaks_left) == 1
    assert (around.submodules, around.breaks_left) == (["encoder.layers.0"], [])
    assert "fix 1 or 2 above removed it" in " ".join(str(run).split())


def test_an_update_under_other_settings_deletes_no_entry(project, recorded):
    shutil.copytree(recorded, project.root, dirs_exist_ok=True)
    stored = json.loads((project.root / BASELINE).read_text())
    stored["models"]["unlisted.py"] = {"mode": "eval"}
    (project.root / BASELINE).write_text(json.dumps(stored))
    crosspath.check(update=True, dtype="bfloat16", progress=False)
    kept = ["nets/net.py", "nets/net.py (bfloat16)"]
    assert list(read_baseline(project.root / BASELINE).models) == [*kept, "unlisted.py"]
    project.write(
        "pyproject.toml", "[tool.crosspath]\nmodels = ['nets/net.py']\ndtype = 'bf16'", ""
    )
    crosspath.check(update=True, progress=False)
    assert list(read_baseline(project.root / BASELINE).models) == kept
