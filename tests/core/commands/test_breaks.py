"""The page of `breaks`."""


def test_the_header_names_a_models_own_autocast(project):
    forward = """
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.proj(x)
    """
    project.model("net.py", forward)
    assert project.cli("breaks", "net.py").stdout.startswith("net.py on cpu, autocast to bfloat16")
