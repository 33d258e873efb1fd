"""All that stops `torch.export`, in one pass."""

import crosspath

NET = """
    @torch.library.custom_op("obstacles::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def helper(x):
        if x.abs().max().item() > 1:
            return x / 2
        return x

    class Net(nn.Linear):
        def forward(self, x):
            if torch.isnan(x).any():
                raise ValueError("a NaN")
            for _ in range(2):
                if x.sum() > 0:
                    x = super().forward(x)
                else:
                    x = -x
            x = twice(helper(x))
            return x + torch.from_numpy(x.detach().numpy().max(0))

    def build():
        return Net(4, 4).eval(), (torch.randn(3, 4),)
"""


def test_each_obstacle_has_its_line_and_a_fix_only_if_that_was_tried(project):
    project.write("net.py", NET)
    project.cli("export", "net.py", "--paths", "onnx", "--to", "ship", "--out", "run")
    (row,) = crosspath.load("run").results
    found = [each.figures for each in row.notices if each.code == "obstacle"]
    lines = ("isnan", "x.sum() > 0", ".item()", "twice(helper", ".numpy()")
    assert [each["line"] for each in found] == [
        f"net.py:{project.line_of('net.py', text)}" for text in lines
    ]
    assert [each["fix"] for each in found] == [
        "torch._assert_async(torch.logical_not(torch.isnan(x).any()))",
        "x = torch.where(x.sum() > 0, super().forward(x), -x)",
        "return torch.where(x.abs().max() > 1, x / 2, x)",
        "torch.library.register_fake('obstacles::twice', lambda x, *_, **__: torch.empty_like(x))",
        None,
    ]
    assert row.notice("obstacles-end").figures == {"count": 5, "exports": True, "fixed": False}
