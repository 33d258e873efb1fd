"""What goes with an `hf:` model: its tokenizer's or processor's files, and a decoder's loop."""

import contextlib
from pathlib import Path
from typing import Any

from crosspath.base.notices import Notice, notice
from crosspath.paths import standalone
from crosspath.worker.runner import Runner

_SAMPLE = "The Seine flows past Notre-Dame, doesn't it? 12 °C."


def write_text_files(runner: Runner, folder: Path, manifest: dict[str, Any]) -> list[Notice]:
    spec, step = runner.model.loader.spec, runner.workload.module
    if spec.kind != "hf" or spec.submodule:
        return []
    from crosspath.models.workload.huggingface import preprocessor_of

    if (own := preprocessor_of(spec)) is not None:
        own.save_pretrained(folder)
    if not spec.decoding or runner.case.path.export_kind != "stand-alone":
        return []
    tokenizer = getattr(own, "tokenizer", own)
    if not _is_whole_in(folder / "tokenizer.json", tokenizer):
        return [notice("no-loop")]
    batch, context = step.get_buffer("text").shape
    ends = runner.model.loader.prompts.ends(tokenizer)
    manifest["decoding"] = {"batch": batch, "room": context - 1, "ends": ends}
    (folder / "generate.py").write_text(standalone.source(standalone.file_of("generate")), "utf-8")
    return []


def _is_whole_in(file: Path, tokenizer: Any) -> bool:
    """Some tokenizers do a part of their work in Python."""
    from tokenizers import Tokenizer

    with contextlib.suppress(Exception):  # it has no such file, or refuses the text
        alone = Tokenizer.from_file(str(file))
        alone.no_padding()
        ids = alone.encode(_SAMPLE).ids
        is_same = alone.decode(ids, skip_special_tokens=False) == tokenizer.decode(ids)
        return is_same and ids == tokenizer(_SAMPLE)["input_ids"]
    return False
