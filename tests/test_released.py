"""What was released stays: names, arguments, flags, JSON keys, pages, statuses and stored files."""

import dataclasses
import importlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

import crosspath
from crosspath.records.row import records_of

DATA, GOLDEN = Path(__file__).parent / "data", Path(__file__).parent / "golden"
RELEASED = json.loads((DATA / "released-c5e2052.json").read_text())
RUNS = sorted([*DATA.glob("*-format-*.json"), *DATA.glob("runs/*.json")])


def parameters(value):
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if inspect.isfunction(value):
        return list(inspect.signature(value).parameters)
    return dir(value)


@pytest.mark.parametrize("module", RELEASED["names"])
def test_public_names_keep_their_arguments_and_members(module):
    found = importlib.import_module(module)
    for name, released in RELEASED["names"][module].items():
        assert name in found.__all__
        now = parameters(getattr(found, name))
        assert set(released["all"]) <= set(now), name
        assert now[: len(released["positional"])] == released["positional"], name


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_each_command_keeps_its_flags(project, command):
    listed = re.findall(r"(?<![\w-])--?[a-z][\w-]*", project.cli(command, "--help").stdout)
    assert set(RELEASED["flags"][command]) <= set(listed)


def keys_of(kind, prefix=""):
    """Every key that the JSON of such a record can hold, at any depth."""
    if isinstance(kind, msgspec.inspect.DataclassType):
        for field in kind.fields:
            if field.name in records_of(kind.cls):  # its keys are the row's own
                yield from keys_of(field.type, prefix)
                continue
            yield prefix + field.name
            yield from keys_of(field.type, f"{prefix}{field.name}.")
    inner = (getattr(kind, name, None) for name in ("item_type", "value_type"))
    for part in filter(None, [*inner, *getattr(kind, "types", ())]):
        yield from keys_of(part, prefix)


@pytest.mark.parametrize("command", RELEASED["keys"])
def test_rows_keep_their_json_keys(tmp_path, command):
    row = {"model": "m", "path": "p", "device": "cpu", "dtype": "", "strategy": "static"}
    row |= {"command": "run", "statuses": [None, None]}
    stored = {"format": 1, "command": command, "environment": {}, "results": [row]}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    kind = msgspec.inspect.type_info(type(crosspath.load(tmp_path).results[0]))
    assert set(RELEASED["keys"][command]) <= set(keys_of(kind))


@pytest.mark.parametrize("file", RUNS, ids=lambda file: file.stem)
def test_a_stored_run_prints_its_golden_page(file):
    """After a change of wording that you meant, set CROSSPATH_TEST_GOLDEN=update."""
    page, golden = crosspath.report(file), GOLDEN / f"{file.stem}.txt"
    if os.environ.get("CROSSPATH_TEST_GOLDEN") == "update":
        golden.write_text(page)
    assert page == golden.read_text()


@pytest.mark.parametrize(
    "arguments, status",
    [
        (("report", "cpu-quiet.json"), 0),
        (("diff", "cpu-quiet.json", "cpu-quiet.json"), 0),
        (("diff", "cpu-quiet.json", "cpu-added-break.json"), 1),
        (("fusion", "h200-fusion.json"), 0),
        (("report", "absent.json"), 2),
    ],
    ids=str,
)
def test_exit_statuses(project, arguments, status):
    given = [DATA / "runs" / word if word.endswith(".json") else word for word in arguments]
    assert project.cli(*given).returncode == status


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a capture holds its Python's bytecode")
def test_a_stored_capture_opens_whole():
    import torch

    from crosspath.engine.model_specs import parse_specs
    from crosspath.models.workload.loader import ModelLoader

    net, step = (ModelLoader(spec, 0) for spec in parse_specs(DATA / "capture-a8b5fc8", {}))
    module, calls = net.make().module, net.listed_calls()
    assert [(call.args[0].shape, call.kwargs) for call in calls] == [
        ((rows, 4), {"shift": 1.0}) for rows in (2, 3)
    ]
    for call in calls:
        assert module(*call.args, **call.kwargs).equal(module.proj(call.args[0]) * 2 + 1)
    training = step.make()
    before = [weight.clone() for weight in training.module.parameters()]
    training.module(*training.inputs.args)
    assert len(before) == 2 and not any(map(torch.equal, before, training.module.parameters()))


def test_a_stored_export_passes_its_check_and_is_known_as_ours(tmp_path):
    from crosspath.commands.export.folder import refuse_other_files

    folder = shutil.copytree(DATA / "export-a8b5fc8", tmp_path / "export")
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, folder / "check.py"], env=quiet, check=True)
    assert len(refuse_other_files(folder)) == 6
