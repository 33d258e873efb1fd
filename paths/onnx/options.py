"""ONNX Runtime's settings and rewrites, each beside the lines by which a user would get it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxscript import ir

from crosspath.base.files import build_once
from crosspath.paths import snippets, standalone
from crosspath.paths.contract import Unsupported
from crosspath.paths.onnx.providers import Provider

# Otherwise its pool spins for 44 ms after each call, into the next path's round.
_SESSION_ENTRIES = {"session.force_spinning_stop": "1"}
NO_TELEMETRY = "import os\nos.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')\n"
_FUSE = """\
from onnxscript.rewriter.ort_fusions import optimize_for_ort
optimize_for_ort(graph.model)
"""
_QUANTISE = """\
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
quantizer = MatMulNBitsQuantizer(
    'model.onnx', bits={bits}, block_size=32, is_symmetric=True, accuracy_level=4
)
quantizer.process()
quantizer.model.save_model_to_file('quantised.onnx', True)
"""
_SESSION = """\
import onnxruntime as ort
{onnx_threads}
options = ort.SessionOptions()
options.intra_op_num_threads = onnx_threads({threads})
options.graph_optimization_level = ort.GraphOptimizationLevel.{level}
{entries}session = ort.InferenceSession({file!r}, options, {providers!r})
names = [x.name for x in session.get_inputs()]
def fast(*args, **kwargs):
    args, kwargs = as_exported(*args, **kwargs)
    given = [x.detach().numpy() for x in (*args, *kwargs.values()) if torch.is_tensor(x)]
    return session.run(None, dict(zip(names, given)))
"""


@dataclass(frozen=True)
class OnnxOptions:
    # "basic", "extended" or "all".
    optimization_level: str = "all"
    # Attention, GELU and skip connections with their norms, as ONNX Runtime's own ops.
    transformer_fusions: bool = False
    # Quantizes matmul weights to this many bits, and their activations to 8, in blocks.
    weight_bits: int | None = None
    # On CUDA: replay each shape's kernels as one graph; give convolutions their channels last.
    cuda_graph: bool = False
    nhwc: bool = False

    @property
    def rewrites(self) -> bool:
        """The fusions look for attention that is written out, as it is in the older opset."""
        return self.transformer_fusions

    def rewritten(self, file: Path) -> Path:
        if self.transformer_fusions:
            plain = file
            file = build_once(file.parent / "fused/model.onnx", lambda to: _fuse(plain, to))
        if bits := self.weight_bits:
            full = file
            file = build_once(
                file.parent / f"{bits}/model.onnx", lambda to: _shrink(full, to, bits)
            )
        return file

    def apply(self, options: ort.SessionOptions, threads: int) -> None:
        options.intra_op_num_threads = threads
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, self._level)
        for entry in _SESSION_ENTRIES.items():
            options.add_session_config_entry(*entry)

    def for_loader(self, provider: Provider) -> dict[str, Any]:
        return {
            "threads": snippets.chosen_threads(provider.target),
            "optimization_level": self._level,
            "session_entries": _SESSION_ENTRIES,
            "cuda_graph": self.cuda_graph,
            "provider": provider.name,
            "providers": provider.request(ort.SessionOptions()),
            "device": [provider.device_type, provider.device_id],
        }

    def snippet(self, opset: int, provider: Provider) -> str:
        lines = f"graph = torch.onnx.export(program, opset_version={opset})\n"
        lines += _FUSE if self.transformer_fusions else ""
        lines += "graph.save('model.onnx')\n"
        lines += _QUANTISE.format(bits=self.weight_bits) if self.weight_bits else ""
        entries = (f"options.add_session_config_entry{e!r}\n" for e in _SESSION_ENTRIES.items())
        return lines + _SESSION.format(
            onnx_threads=standalone.body("onnx_threads"),
            threads=snippets.chosen_threads(provider.target) or "",
            level=self._level,
            entries="".join(entries),
            file="quantised.onnx" if self.weight_bits else "model.onnx",
            providers=[provider.name],
        )

    @property
    def _level(self) -> str:
        return f"ORT_ENABLE_{self.optimization_level.upper()}"


def _fuse(source: Path, file: Path) -> None:
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model, counts = optimize_for_ort(ir.load(source))
    if not any(counts.values()):
        raise Unsupported("no transformer fusion matches this graph")
    ir.save(model, file, external_data=f"{file.name}.data")


def _shrink(source: Path, file: Path, bits: int) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        str(source), bits=bits, block_size=32, is_symmetric=True, accuracy_level=4
    )
    quantizer.process()
    if not any(node.op_type == "MatMulNBits" for node in quantizer.model.nodes()):
        raise Unsupported("ONNX Runtime's quantizer found no MatMul with constant weights")
    quantizer.model.save_model_to_file(str(file), True)
