import contextlib
import gc
import importlib
import io
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import msgspec
import pytest

from crosspath.base.frames import package_folder
from crosspath.cli import main
from crosspath.engine import options as settings
from crosspath.engine import passes
from crosspath.engine.path_registry import known_paths
from crosspath.runtime import machine, user_cache
from crosspath.runtime.fork_server import keeping_fork_servers

# Many tests start a Python that imports torch, and the README's install compiles no bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
STARTUP = Path(__file__).parent / "support/startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))
PRELUDE = "import torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    gc.freeze()  # torch's million objects last, and XLA's path collects after each compile
    for item in items:
        if "module_project" in item.fixturenames:  # or two processes would each make its runs
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))
    if not machine.torch_has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no CUDA device here"))


class OneThread:
    def __getattr__(self, name):
        return (lambda: 1) if name == "default_threads" else getattr(machine, name)


def keeping_roofline(*arguments, measure=passes.MeasureRoofline):
    return msgspec.structs.replace(measure(*arguments), keep=True)


@pytest.fixture(scope="session", autouse=True)
def shared_compiler_cache(tmp_path_factory):
    """Inductor's precompiled header takes 10 s to build, so the whole suite shares one."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "crosspath"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder.parent))
        patch.setenv("CROSSPATH_CACHE", str(folder))
        patch.setenv("CROSSPATH_SECONDS", "0.1")  # no test judges a speed
        # Two tests at once would each spin on the other's cores.
        patch.setenv("OMP_WAIT_POLICY", "passive")
        patch.setenv("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")  # the kernels keep theirs
        # Or each new Python that compiles would start five more, to probe the CPU.
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
        patch.setenv(user_cache.MACHINE_VARIABLE, str(folder / user_cache.MACHINE))
        # One thread count needs one fork server. `project.spawn` has the real default.
        patch.setattr(settings, "machine", OneThread())
        # Tests disturb each other, so no run would keep a roofline, and each would measure one.
        patch.setattr(passes, "MeasureRoofline", keeping_roofline)
        patch.delenv("GITHUB_ACTIONS", raising=False)
        patch.setattr(sys, "path", [*sys.path, str(Path(__file__).parent / "support")])
        patch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
        patch.setattr(sys, "path", [*sys.path, str(STARTUP)])
        # The docs' `python` is the one that has torch, as in an activated environment.
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        importlib.import_module("quick_export")
        with keeping_fork_servers(["warm_imports"]):
            yield


class Project:
    """A user's folder, and the command line run in it."""

    def __init__(self, root: Path):
        self.root = root

    def write(self, name, source, prelude=PRELUDE):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(prelude + textwrap.dedent(source))
        return file

    def model(self, name, forward, inputs="torch.randn(3, 4)", more=""):
        """A file whose module has one Linear, `proj`, and the given forward method."""
        body = textwrap.indent(textwrap.dedent(forward).strip("\n"), "    ")
        source = (
            "class Net(nn.Module):\n"
            "    def __init__(self):\n"
            "        super().__init__()\n"
            "        self.proj = nn.Linear(4, 4)\n"
            "        self.register_buffer('total', torch.zeros(4))\n"
            "        self.count = 0\n"
            f"{body}\n"
            f"def build():\n    return Net().eval(), ({inputs},)\n"
        )
        return self.write(name, source + textwrap.dedent(more))

    def line_of(self, name, text):
        lines = (self.root / name).read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if text in line)

    def popen(self, *arguments, env=None, **options):
        command = [sys.executable, "-m", "crosspath", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A suite that runs in the background would pass on that it ignores Ctrl-C.
        pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(
            command, cwd=self.root, env=os.environ | (env or {}), **pipes | options
        )

    def spawn(self, *arguments, env=None):
        """The command line in a process of its own."""
        process = self.popen(*arguments, env=env)
        stdout, stderr = process.communicate(timeout=900)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def cli(self, *arguments, env=None):
        """The command line in this process, whose workers then need not import torch."""
        env = env or {}
        if arguments[:1] == ("watch",):  # its program writes to the real streams
            return self.spawn(*arguments, env=env)
        stdout, stderr = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.root)
            patch.setattr(sys, "argv", ["crosspath", *map(str, arguments)])
            patch.setattr(sys, "stdout", stdout)
            patch.setattr(sys, "stderr", stderr)
            patch.setattr(signal, "signal", lambda *_: None)
            patch.setattr(tempfile, "tempdir", None)
            added = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
            patch.setattr(sys, "path", [sys.path[0], *added, *sys.path[1:]])
            for name, value in env.items():
                patch.setenv(name, value)
            known_paths.cache_clear()
            with pytest.raises(SystemExit) as ended:
                main()
        known_paths.cache_clear()
        streams = (stream.buffer.getvalue().decode() for stream in (stdout, stderr))
        return subprocess.CompletedProcess(arguments, ended.value.code or 0, *streams)

    def rows(self, *arguments, env=None):
        """The command's JSON results, by path."""
        done = self.cli(*arguments, "--format", "json", env=env)
        assert done.returncode == 0, done.stderr
        return {row["path"]: row for row in json.loads(done.stdout)["results"]}

    def plant_paths(self, **sources):
        """Installs paths the way another package would. Returns the environment that sees them."""
        for name, source in sources.items():
            self.write(f"site/planted_{name}.py", source)
        entries = "".join(f"{name} = planted_{name}\n" for name in sources)
        self.write("site/planted-1.dist-info/entry_points.txt", f"[crosspath.paths]\n{entries}", "")
        self.write("site/planted-1.dist-info/METADATA", "Name: planted\nVersion: 1\n", "")
        search = [str(self.root / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": os.pathsep.join(search)}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture
def quiet_machine(monkeypatch):
    """Other tests are not counted as load. For models that sleep, which load does not slow."""
    monkeypatch.setattr("crosspath.engine.timing._ForeignLoad.cores", lambda load: 0.0)


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def in_process():
    """Compiles a module on one path in this process, and judges two calls against eager."""
    import copy

    import torch

    from crosspath.models.workload.workload import Inputs, Workload, to_outcome
    from crosspath.paths.contract import Target
    from crosspath.verify.judge import Expected, Tolerance, judge, overall
    from crosspath.verify.side_effects import find_effects

    @torch.no_grad()
    def check(
        path, module, *args, dtype="float32", device="cpu", autocast=False, train=False, **kwargs
    ):
        info = known_paths()[path]
        workload = Workload(module, Inputs(args, kwargs), train=train)
        target = Target(torch.device(device), dtype, autocast, variant=info.variant)
        probe = copy.deepcopy(workload)
        run = lambda w, inputs: w.step(w.module, inputs, contextlib.nullcontext())  # noqa: E731
        workload.effects = find_effects(probe, [probe.inputs] * 2, lambda i: run(probe, i))
        eager = copy.deepcopy(workload)
        compiled = importlib.import_module(info.module).prepare(workload, target)
        bound, checks = compiled.bind(workload.inputs.fresh()), []
        for call in (1, 2):
            with target.mixed_precision():
                expected = to_outcome(eager.observe(run(eager, eager.inputs), eager.inputs))
            outcome = compiled.read(compiled.call(bound))
            checks += judge(outcome, Expected(expected, expected), Tolerance(dtype), call)
        return overall(checks), compiled

    return check


@pytest.fixture
def package_copy(tmp_path):
    """A copy of crosspath to change, laid out as the wheel is."""
    copy, skip = tmp_path / "copy" / "crosspath", shutil.ignore_patterns("__pycache__")
    for part in ("", "capture", "models", "paths", "reports"):
        source = package_folder(f"crosspath.{part}".rstrip("."))
        shutil.copytree(source, copy / part, ignore=skip, dirs_exist_ok=True)
    return copy
