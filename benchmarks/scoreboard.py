"""Other people's models on each compiler, with random weights: which rows are right, and whose
fault the others are."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

COMPILERS = ("inductor", "onnx", "xla")
NARROW = {
    "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 8192,
}  # fmt: skip
EXPERTS = NARROW | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
# Each class has two layers, and otherwise its default config but for what stands here.
TRANSFORMERS: dict[str, tuple[str, dict[str, Any]]] = {
    "BertForMaskedLM": ("text", {}),
    "DebertaV2Model": ("text", {"relative_attention": True, "vocab_size": 8192}),
    "ModernBertModel": ("text", {}),
    "GPT2LMHeadModel": ("text", {}),
    "T5ForConditionalGeneration": ("text", {}),
    "LlamaForCausalLM": ("text", NARROW),
    "Gemma3ForCausalLM": ("text", NARROW | {"sliding_window": 16}),
    "MixtralForCausalLM": ("experts", NARROW),
    "Qwen3MoeForCausalLM": ("experts", EXPERTS),
    "Mamba2ForCausalLM": (
        "recurrent",
        {"hidden_size": 256, "num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 32},
    ),
    "Dinov2Model": ("vision", {}),
    "SegformerForSemanticSegmentation": ("vision", {}),
    "CLIPModel": ("vision", {}),
    "WhisperForConditionalGeneration": ("audio", {}),
    "Wav2Vec2ForCTC": ("audio", {}),
}
VISION = (
    "timm:convnext_atto",
    "timm:vit_tiny_patch16_224",
    "timm:mobilenetv3_small_050",
    "timm:resnet10t",
    "torchvision:resnet18",
    "torchvision:shufflenet_v2_x0_5",
    "torchvision:squeezenet1_1",
)
FUNCTIONS = {
    "unet": ("diffusers", "diffusion"),
    "vae": ("diffusers", "diffusion"),
    "dit": ("diffusers", "diffusion"),
    "lora_llama": ("peft", "text"),
    "ia3_roberta": ("peft", "text"),
    "transformer": ("torch.nn", "text"),
    "lstm": ("torch.nn", "recurrent"),
    "gru": ("torch.nn", "recurrent"),
    "flex_attention": ("torch.nn", "text"),
}


def models(folder: Path) -> dict[str, tuple[str, list[str]]]:
    """For each name: its field, and how the command line names it."""
    import transformers

    listed = {}
    for name, (field, sizes) in TRANSFORMERS.items():
        config = getattr(transformers, name).config_class(architectures=[name], **sizes)
        config.save_pretrained(folder / name)
        form = [f"hf:{folder / name}", "--random-weights", "--set", "layers=2"]
        listed[f"transformers:{name}"] = field, form
    listed |= {name: ("vision", [name, "--random-weights"]) for name in VISION}
    file = Path(__file__).with_name("library_models.py")
    return listed | {
        f"{library}:{name}": (field, [f"{file}:{name}"])
        for name, (library, field) in FUNCTIONS.items()
    }


def run(name: str, form: list[str], folder: Path, flags: list[str]) -> dict[str, dict[str, Any]]:
    """Each compiler's row. A model that `folder` has finished is not run again."""
    start, out = time.monotonic(), folder / name.replace(":", "-")
    paths = ",".join(["eager", *COMPILERS])
    command = [sys.executable, "-m", "crosspath", "run", *form, "--paths", paths, "--locate"]
    saved, refusal = out / "run.json", ""
    if not (saved.exists() and json.loads(saved.read_text())["complete"]):
        done = subprocess.run([*command, "-q", "--out", out, *flags], capture_output=True)
        refusal = done.stderr.decode()
    rows = json.loads(saved.read_text())["results"] if saved.exists() else []
    found = {path: {"status": "not_run", "reason": refusal} for path in COMPILERS}
    found |= {row["path"]: row for row in rows if row["path"] in COMPILERS}
    statuses = " ".join(row["status"] for row in found.values())
    print(f"{name}: {statuses} in {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    return found


def blame(row: dict[str, Any]) -> list[str | None]:
    place = row.get("location") or {}
    line = f"{place['file']}:{place['line']}" if place.get("file") else None
    return [row["status"], row.get("culprit"), line, row["reason"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `run`.")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of names")
    parser.add_argument("--at-once", type=int, default=1, help="how many models")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, to take up later")
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(given.at_once) as pool:
        listed = models(Path(scratch))
        names = [name for name in listed if any(part in name for part in given.only)]
        each = partial(run, folder=given.keep or Path(scratch), flags=flags)
        board = dict(zip(names, pool.map(each, names, (listed[n][1] for n in names)), strict=True))
    table = [[n, listed[n][0], *(r["status"] for r in board[n].values())] for n in names]
    print(tabulate(table, ["model", "field", *COMPILERS], "github"))
    rows = [(name, path, row) for name in names for path, row in board[name].items()]
    others = [[n, p, *blame(r)] for n, p, r in rows if r["status"] not in ("ok", "imprecise")]
    print(f"\n{len(rows) - len(others)} of {len(rows)} rows are ok or imprecise.\n")
    print(tabulate(others, ["model", "path", "status", "culprit", "line", "reason"], "github"))
    for name, path, row in rows:
        for trial in row.get("trials", ()) if row["status"] == "ok" else ():
            if trial["status"] not in ("ok", "imprecise", "unverified"):
                print(f"{name}, {path}, on {trial['name']}: {trial['status']}: {trial['reason']}")


if __name__ == "__main__":
    main()
