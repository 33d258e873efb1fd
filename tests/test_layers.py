"""The rules of the architecture, and that the checks on them can fail."""

import ast
import re
import subprocess
import sys
import typing
from collections import defaultdict
from pathlib import Path

import pytest

import crosspath
from crosspath.commands import COMMANDS
from crosspath.engine.path_registry import known_paths
from crosspath.reports import notices
from crosspath.runtime.protocol import Request
from crosspath.worker.serve import handler_of

CONFIG = Path(__file__).parent.parent / "pyproject.toml"
HANDED_OVER = (("standalone", "aot_loader.py"), ("standalone", "buckets.py"))
PLANTED = {
    "base/text.py": ("import crosspath.engine.flags", ["The parent's layers", "No cycle"]),
    "analysis/roofline.py": ("import torch", ["imports no compiler"]),
    "commands/tune/records.py": ("import crosspath.storage.runs", ["load in both processes"]),
    "capture/sites.py": ("import crosspath.paths.contract", ["The worker's layers"]),
    "verify/judge.py": ("import crosspath.runtime.protocol", ["knows no protocol"]),
    "commands/run/worker.py": ("import crosspath.reports", ["Workers know nothing of the parent"]),
}


def lint_imports(package):
    command = [Path(sys.executable).with_name("lint-imports"), "--config", CONFIG, "--no-cache"]
    return subprocess.run(command, cwd=package.parent, env={}, capture_output=True, text=True)


def test_the_layers_hold_and_each_contract_can_be_broken(package_copy):
    assert lint_imports(package_copy).returncode == 0
    for name, (line, _) in PLANTED.items():
        (package_copy / name).write_text(f"{(package_copy / name).read_text()}\n{line}\n")
    done = lint_imports(package_copy)
    said = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert all(f"{name} BROKEN" in said for _, names in PLANTED.values() for name in names)


def test_what_only_one_command_imports_lies_in_its_folder(package_copy):
    importers = defaultdict(set)
    for file in package_copy.rglob("*.py"):
        first, second, *_ = *file.relative_to(package_copy).parts, ""
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                for module in (node.module, *(f"{node.module}.{a.name}" for a in node.names)):
                    importers[module].add(second if first == "commands" else None)
    for request in re.findall(
        r'handler = "([\w.]+):', (package_copy / "runtime/requests.py").read_text()
    ):
        importers[f"crosspath.{request}"].add(None)  # any command can send it
    shared = ("analysis", "base", "engine", "records", "runtime", "storage", "verify", "worker")
    files = [file for folder in shared for file in (package_copy / folder).glob("*.py")]
    found = {file: importers[f"crosspath.{file.parent.name}.{file.stem}"] for file in files}
    assert len(found) > 50
    assert {
        f.name: users for f, users in found.items() if len(users) == 1 and None not in users
    } == {}


def branches_on_names(source):
    names = {*known_paths(), *(path.compiler for path in known_paths().values())}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.Match):
            literals = {n.value for n in ast.walk(node) if isinstance(n, ast.Constant)}
            if literals & names and re.search(r"\b(path|compiler)\b", ast.unparse(node)):
                yield ast.unparse(node)


def test_no_code_outside_paths_branches_on_a_paths_name(package_copy):
    files = (f for f in package_copy.rglob("*.py") if package_copy / "paths" not in f.parents)
    assert [found for file in files for found in branches_on_names(file.read_text())] == []
    assert list(branches_on_names("if row.compiler in ('onnx', 'xla'): pass"))


def test_each_request_names_the_handler_that_takes_it():
    def below(kind):
        return [each for sub in kind.__subclasses__() for each in (sub, *below(sub))]

    for name in (*COMMANDS, "doctor"):
        getattr(crosspath, name)
    assert len(below(Request)) > 30
    for request in below(Request):
        handler, _ = handler_of(request.handler)
        assert issubclass(request, typing.get_type_hints(handler)["request"]), request


def private_uses(source):
    nodes = (ast.Attribute, ast.Import, ast.ImportFrom)
    said = (ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, nodes))
    pattern = r"((from|import) )?torch(?!\.ops\b)(\.\w+)*(\.| import )_[a-zA-Z]"
    return [text for text in said if re.match(pattern, text)]


def test_torchs_private_parts_are_used_in_one_package(package_copy):
    # Two files are handed to users, and so cannot import that package.
    files = (f for f in package_copy.rglob("*.py") if f.parent.name != "internals")
    files = (file for file in files if file.parts[-2:] not in HANDED_OVER)
    assert {file.name: uses for file in files if (uses := private_uses(file.read_text()))} == {}
    assert private_uses("import torch._dynamo\nfrom torch.utils import _pytree\ntorch._C.x")[2:]


def test_every_notice_has_a_sentence(package_copy):
    sources = "".join(file.read_text() for file in package_copy.rglob("*.py"))
    used = set(re.findall(r'\b[Nn]otice\(\s*"([\w-]+)"', sources))
    assert len(used) > 30 and used <= {*notices.WARNINGS, *notices.NOTES, *notices.FACTS}


def patches():
    from crosspath.capture.internals import aot, dynamo_hooks, fake_gpu, inductor_hooks
    from crosspath.capture.internals.inductor_annotations import Annotating
    from crosspath.records.chips import CHIPS

    return {
        "dynamo": dynamo_hooks.DynamoHooks,
        "inductor": inductor_hooks.InductorActivity,
        "annotations": Annotating,
        "aot": aot.Recording,
        "absent gpu": lambda: fake_gpu.fake_device(CHIPS["sm_90"], print),
    }


def functions_of_torch():
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = [
        v for m in modules for v in list(vars(m).values()) if type(v) in (type, type(ast.AST))
    ]
    classes += [v for c in classes for v in vars(c).values() if type(v) is type]
    owners = {id(owner): owner for owner in (*modules, *classes)}
    return {(at, name): v for at, o in owners.items() for name, v in list(vars(o).items())}, owners


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["dynamo", "inductor", "annotations", "aot", "absent gpu"])
def test_each_patch_undoes_itself_and_fails_when_a_target_moves(name, monkeypatch):
    patch = patches()[name]
    before, owners = functions_of_torch()

    def changed():
        now = {(at, n): vars(owners[at]).get(n) for at, n in before}
        return [key for key, value in now.items() if value is not before[key] and callable(value)]

    with patch():
        targets = changed()
    assert targets and not changed()
    for at, attribute in targets:
        if any(attribute in vars(base) for base in getattr(owners[at], "__mro__", ())[1:]):
            continue  # it would still be inherited
        with monkeypatch.context() as moving:
            moving.delattr(owners[at], attribute)
            with pytest.raises(Exception, match=attribute), patch():
                pass
        assert not changed()
