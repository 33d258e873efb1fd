"""Other people's machines, as planted files and a planted NVML."""

import http.server
import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest
import torch

import crosspath
from crosspath.analysis.comparability import hardware_name
from crosspath.capture.kernels import launches
from crosspath.engine import timing
from crosspath.models.workload.quantised import has_fp8
from crosspath.paths.contract import Target
from crosspath.paths.onnx.providers import choose_provider
from crosspath.paths.toolchain import openmp_includes
from crosspath.paths.xla.rules.attention import has_cudnn_attention
from crosspath.runtime import machine
from crosspath.verify.devices import name_of

GB = 10**9
LIMITS = {
    "0::/slurm/job_1/step_0": {
        "slurm/job_1/cpu.max": "400000 100000",
        "slurm/job_1/step_0/cpu.max": "max 100000",
        "slurm/job_1/memory.max": 4 * GB,
        "slurm/job_1/memory.stat": f"anon {GB}\nfile {GB}",
    },
    "4:cpu,cpuacct:/slurm/job_1\n3:memory:/slurm/job_1\n2:cpuset:/other": {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/slurm/job_1/cpu.cfs_quota_us": 400000,
        "cpu,cpuacct/slurm/job_1/cpu.cfs_period_us": 100000,
        "memory/slurm/job_1/memory.limit_in_bytes": 4 * GB,
        "memory/slurm/job_1/memory.stat": f"rss 5\ntotal_cache {GB}\ntotal_rss {GB}",
    },
}


@pytest.mark.parametrize("membership", LIMITS, ids=["nested-v2", "v1"])
def test_a_schedulers_limits_are_kept(project, monkeypatch, membership):
    for name, text in LIMITS[membership].items():
        project.write(name, str(text), prelude="")
    monkeypatch.setattr(machine, "CGROUP_ROOT", project.root)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", project.write("own", membership, prelude=""))
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(64)))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=512 * GB))
    assert (machine.usable_cores(), machine.available_memory()) == (4, 3 * GB)


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        (None, ["A100", "T4"]),
        ("2", ["T4"]),
        ("2,-1,0", ["T4"]),
        ("-1,0", []),
        ("", []),
        ("GPU-A1", ["A100"]),
        ("MIG-7", ["A100 MIG 1g.10gb"]),
    ],
)
def test_only_the_gpus_in_sight_are_named_and_a_broken_one_hides_none(monkeypatch, visible, names):
    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    planted = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": refuse,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": lambda index: ["A100", None, "T4"][index] or refuse(),
        "DeviceGetHandleByUUID": {"MIG-7": "A100 MIG 1g.10gb"}.get,
        "DeviceGetUUID": "GPU-{}".format,
        "DeviceGetName": str,
    }
    for name, function in planted.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu["name"] for gpu in machine.gpus()] == names


def test_an_arm_core_is_named_by_its_numbers(project, monkeypatch):
    facts = "processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd40\n"
    monkeypatch.setattr(machine, "CPU_INFO", project.write("cpuinfo", facts, prelude=""))
    monkeypatch.setattr("sys.platform", "linux")
    assert machine.cpu_name().endswith(", CPU implementer 0x41, CPU part 0xd40")


def test_cudnns_attention_needs_ampere():
    assert [*map(has_cudnn_attention, ("7.5", "gfx942", "8.0", "12.0"))] == [0, 0, 1, 1]


def test_a_models_own_tf32_is_undone_and_compiler_variables_are_shown(project):
    forward = """
        def forward(self, x):
            assert torch.backends.cudnn.conv.fp32_precision != "tf32"
            return self.proj(x)
    """
    project.model("net.py", forward, more='torch.backends.fp32_precision = "tf32"')
    env = {"TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS": "1", "TORCHINDUCTOR_CACHE_DIR": "/elsewhere"}
    flags = ("--paths", "xla", "--device", "cpu", "--strict", "--out", "kept")
    done = project.cli("run", "net.py", *flags, env=env)
    assert done.returncode == 0 and "CAPTURE_SCALAR_OUTPUTS=1" in done.stdout, done.stdout
    assert "TORCHINDUCTOR_CACHE_DIR" not in crosspath.load("kept").environment["variables"]


def test_a_gated_repository_is_blamed_on_its_licence(project):
    class Gate(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(project.root)}
        env |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "NO_PROXY": "127.0.0.1"}
        done = project.cli("run", "hf:some/model", "--paths", "eager", env=env)
        hub.shutdown()
    assert done.returncode == 2 and "HF_TOKEN" in done.stderr, done.stderr


def test_amds_chips_are_told_apart_and_get_no_kernel_for_nvidias_float8(monkeypatch):
    chip = SimpleNamespace(name="AMD Radeon Graphics", gcnArchName="gfx942")
    capabilities = [(8, 6), (9, 4), (9, 5), (11, 0)]
    assert [*map(has_fp8, capabilities)] == [0, 1, 1, 1] and name_of(chip) == chip.name
    monkeypatch.setattr("torch.version.hip", "7.0")
    assert [*map(has_fp8, capabilities)] == [0, 0, 1, 0] and "gfx942" in name_of(chip)


def test_the_gpu_that_was_used_is_named_and_not_all_of_the_hosts():
    hardware = {"gpus": [{"name": "A100"}, {"name": "T4"}], "used": {"cuda:1": "T4"}}
    assert hardware_name({"hardware": hardware}, "cuda:1") == "T4"


def test_tensorrt_has_cuda_behind_it_and_migraphx_gets_no_cuda_memory(monkeypatch):
    names = [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "MIGraphX")]
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: names)
    tensorrt, migraphx = (
        choose_provider(Target(torch.device("cuda:1"), "float32", variant=variant))
        for variant in ("tensorrt", "migraphx")
    )
    assert [name for name, _ in tensorrt.request(None)] == names[:2]
    on_gpu = SimpleNamespace(name="Gpu")
    assert (tensorrt.place(on_gpu), migraphx.place(on_gpu)) == (("cuda", 1), ("cpu", 0))


def test_a_mac_is_searched_for_openmp_where_inductor_searches(project, monkeypatch):
    project.write("bin/brew", "#!/bin/sh\necho /brewed", prelude="").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.root / "bin"))
    monkeypatch.setenv("OMP_PREFIX", "/own")
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setattr("sys.platform", "darwin")
    assert openmp_includes() == ["-I/own/include", "-I/brewed/include"]


def test_a_rank_profiles_again_when_another_has_to(monkeypatch):
    asked, votes = [], iter([True, False])
    monkeypatch.setattr(launches, "all_ranks", lambda own: own and next(votes))
    one = launches.Launch("kernel", 1.0)
    monkeypatch.setattr(launches, "_launches", lambda _, n: asked.append(n) or [one] * n)
    launches._profiled_calls(None)
    assert asked == [launches.PROFILED_CALLS] + [1] * launches.PROFILED_CALLS


def test_work_on_the_timed_cores_disturbs_however_many_others_are_idle(monkeypatch):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(64)))
    on_cpu, on_gpu = (SimpleNamespace(case=SimpleNamespace(on_gpu=gpu)) for gpu in (False, True))
    assert timing._crowds(1.0, on_cpu) and not timing._crowds(1.0, on_gpu)


def test_generating_for_a_chip_says_so_if_triton_is_missing(monkeypatch):
    from crosspath.base.errors import Unsupported
    from crosspath.commands.kernels.records import CrossCompile
    from crosspath.commands.kernels.worker import cross_compile

    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(Unsupported, match="Triton is not installed"):
        cross_compile(SimpleNamespace(enter=print), CrossCompile(stages=False))
