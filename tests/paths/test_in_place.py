import pytest
import torch

from crosspath.models import decode
from crosspath.paths.contract import Inputs


@pytest.mark.parametrize("path", ["eager", "inductor", "onnx", "xla"])
def test_decoding_never_copies_the_cache(in_process, path):
    module, args = decode.build(dim=32, heads=2, kv_heads=2, context=512, batch=2)
    verdict, compiled = in_process(path, module, *args)
    assert verdict == ("ok", None)
    with torch.no_grad():
        kernels = compiled.kernels(compiled.bind(Inputs(args)), False).kernels
    cache = 4 * module.cache.keys.numel()
    assert any(0 < kernel.bytes_written < cache for kernel in kernels)
    assert [kernel.name for kernel in kernels if kernel.bytes_written >= cache] == []
