import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from crosspath.paths import dynamo
from crosspath.paths.contract import Inputs, Target, Unsupported, Workload
from crosspath.paths.inductor.triton_only import plain_convolutions, triton_attention


def test_backends_providers_and_a_projects_variants_join_by_name(project):
    project.model("net.py", "def forward(self, x):\n    return self.proj(x).sin() * 2")
    variants = """
        [tool.crosspath.variants]
        "xla:plain" = { xla_cpu_enable_fast_math = false }
        "xla:typo" = { xla_no_such_flag = true }
        "inductor:apart" = { max_fusion_size = 1, realize_opcount_threshold = 0 }
    """
    project.write("pyproject.toml", variants, "")
    paths = "torch:aot_eager,torch:tensorrt,onnx:cpu,onnx:azure,xla:plain,xla:typo,inductor:apart"
    rows = project.rows("run", "net.py", "--device", "cpu", "--paths", paths)
    statuses = ["ok", "unsupported", "ok", "unsupported", "ok", "failed", "ok"]
    assert [row["status"] for row in rows.values()] == statuses
    # This backend compiles nothing itself, and the row has to say so.
    assert not rows["torch:aot_eager"]["took_effect"]
    assert "took no node" in rows["onnx:azure"]["reason"]
    assert "xla_no_such_flag" in rows["xla:typo"]["reason"]
    assert rows["inductor:apart"]["options"]["max_fusion_size"] == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("queries", "keys", "settings"),
    [
        (300, 300, {"is_causal": True}),
        (130, 400, {"is_causal": True, "scale": 0.5}),
        (5, 9, {"attn_mask": torch.arange(9) < torch.arange(5)[:, None]}),
        (5, 9, {"attn_mask": torch.linspace(-2, 2, 45).reshape(1, 1, 5, 9)}),
    ],
)
@torch.no_grad()
def test_attention_is_rewritten_to_flex_attention_with_the_same_answer(queries, keys, settings):
    graphs = []

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **settings)

    torch._dynamo.reset()
    compiled = torch.compile(attend, backend=lambda g, _: graphs.append(g) or g)
    operands = torch.randn(1, 4, queries, 16), *torch.randn(2, 1, 2, keys, 16)
    with triton_attention():
        torch.testing.assert_close(compiled(*operands), attend(*operands))
    assert "flex_attention" in graphs[-1].code and "scaled_dot" not in graphs[-1].code


def test_the_causal_blocks_are_those_that_torch_finds():
    from torch.nn.attention.flex_attention import create_block_mask

    from crosspath.paths.inductor.triton_only import _causal_blocks

    for queries, keys in ((512, 512), (256, 640), (640, 256)):
        found = create_block_mask(lambda b, h, q, k: q >= k, None, None, queries, keys, "cpu")
        ours = _causal_blocks(queries, keys, torch.device("cpu"))
        assert ours.to_dense().equal(found.to_dense())
        assert ours.full_kv_num_blocks.equal(found.full_kv_num_blocks)


def test_a_backend_refuses_a_setting_that_only_inductor_reads():
    workload = Workload(torch.nn.ReLU(), Inputs((torch.ones(2),)))
    target = Target(torch.device("cpu"), "float32", False, 1, "aot_eager", {"max_autotune": True})
    with pytest.raises(Unsupported, match="cannot take the compile option max_autotune"):
        dynamo.prepare(workload, target)


def test_convolutions_that_have_no_template_reach_inductor_as_plain_ones():
    layers = [
        torch.nn.Conv2d(4, 4, (3, 2), 2, (1, 2), (2, 3), groups=2),
        torch.nn.ConvTranspose2d(4, 6, (2, 3), (3, 2), (2, 1), (1, 0), 2, dilation=(1, 2)),
        torch.nn.Flatten(2),
        torch.nn.ConvTranspose1d(6, 2, 4, 2, 1),
        torch.nn.Conv1d(2, 2, 3, 2, 1),
    ]
    model, x = torch.nn.Sequential(*layers), torch.randn(2, 4, 9, 8)
    with plain_convolutions():
        graph = make_fx(model, select_decomp_table())(x)
    found = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    assert [node.args[5:7] for node in found] == [([1, 1], False)] * 4
    torch.testing.assert_close(graph(x), model(x))
