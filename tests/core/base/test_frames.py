"""Whose a frame is must not depend on how crosspath is installed, or on a folder's name."""

import pytest

from crosspath.base import frames

CLONE, PARTS = "/src/crosspath", ("capture", "models", "paths", "reports")
SITE = f"{CLONE}/.venv/lib/python3.11/site-packages"
# Where the package lies, and where its other four folders do.
INSTALLS = {
    "wheel": (f"{SITE}/crosspath", f"{SITE}/crosspath"),
    "strict editable": (f"{CLONE}/build/__editable__.x/crosspath",) * 2,
    "editable": (f"{CLONE}/core", CLONE),
}


@pytest.mark.parametrize("core, beside", INSTALLS.values(), ids=INSTALLS)
def test_each_kind_of_install_gives_the_same_owners(monkeypatch, core, beside):
    folders = {f"crosspath/{part}": f"{beside}/{part}/" for part in PARTS}
    monkeypatch.setattr(frames, "our_folders", lambda: folders | {"crosspath": f"{core}/"})
    owners = {
        f"{SITE}/torch/nn/modules/transformer.py": "tooling",
        f"{SITE}/transformers/models/bert/modeling_bert.py": "model",
        f"{CLONE}/net.py": "model",
        f"{core}/__main__.py": "crosspath",
        f"{beside}/paths/eager.py": "crosspath",
        f"{beside}/models/workload/workload.py": "crosspath",
        f"{beside}/models/llama.py": "model",
        f"{beside}/capture/tracing.py": "hook",
    }
    assert {file: frames.owner_of.__wrapped__(file) for file in owners} == owners
    assert frames.short_path(f"{beside}/models/llama.py") == "crosspath/models/llama.py"


def test_the_folders_of_this_install_are_found():
    from crosspath.models import llama
    from crosspath.paths import eager

    assert [frames.owner_of(module.__file__) for module in (llama, eager)] == ["model", "crosspath"]
