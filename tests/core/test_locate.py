import pytest

STACK = """
class Layer(nn.Linear):
    def __init__(self, faulty):
        super().__init__(8, 8)
        self.faulty = faulty

    def forward(self, x):
        h = super().forward(x).tanh()
        {fault}
        return x + h


def build():
    return nn.Sequential(*(Layer(index == 2) for index in range(6))).eval(), (torch.randn(4, 8),)
"""
FAULTS = {
    "inductor": "h = h * (1.1 if self.faulty and torch.compiler.is_compiling() else 1.0)",
    "xla": "if self.faulty and torch.compiler.is_compiling():\n            h.mul_(1.1)",
}


@pytest.mark.parametrize("path", FAULTS)
def test_a_fault_in_the_third_of_six_layers_is_found_at_its_line(project, path):
    project.write("net.py", STACK.format(fault=FAULTS[path]))
    (row,) = project.rows("run", "net.py", "--paths", path, "--locate").values()
    found = row["location"]
    assert (found["module"], found["file"]) == ("2", "net.py"), row
    assert found["line"] == project.line_of("net.py", "1.1")


def test_a_fault_that_watching_hides_is_said_to_vanish(project):
    project.model("net.py", "def forward(self, x):\n    return self.proj(x)")
    shy = """
        from crosspath.paths.eager import Eager

        def prepare(workload, target):
            def call(x):
                output = workload.module(x)
                return output + 1 if isinstance(output, torch.Tensor) else output

            return Eager(workload, target, call)
    """
    done = project.cli(
        "run", "net.py", "--paths", "shy", "--locate", env=project.plant_paths(shy=shy)
    )
    assert "made the fault vanish" in done.stdout
