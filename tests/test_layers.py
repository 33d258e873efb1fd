"""The rules of the architecture, and that the checks on them can fail."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from crosspath.reports import notices

CONFIG = Path(__file__).parent.parent / "pyproject.toml"
PLANTED = {
    "base/text.py": ("import crosspath.engine.flags", ["The parent's layers", "No cycle"]),
    "engine/limits.py": ("import torch", ["imports no compiler"]),
    "capture/sites.py": ("import crosspath.paths.contract", ["The worker's layers"]),
    "worker/judge.py": ("import crosspath.reports.figures", ["Workers know nothing of the parent"]),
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


def private_uses(source):
    nodes = (ast.Attribute, ast.Import, ast.ImportFrom)
    said = (ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, nodes))
    pattern = r"((from|import) )?torch(?!\.ops\b)(\.\w+)*(\.| import )_[a-zA-Z]"
    return [text for text in said if re.match(pattern, text)]


def test_torchs_private_parts_are_used_in_one_package(package_copy):
    # The loader is handed to users, and AOTInductor's documented entry point has an underscore.
    files = (f for f in package_copy.rglob("*.py") if f.parent.name != "internals")
    files = (file for file in files if file.name != "aot_loader.py")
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
