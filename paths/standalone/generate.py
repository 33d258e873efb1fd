"""Writes a greedy text with this folder alone. It needs `tokenizers`, and what loader.py names.

python generate.py "The Seine flows"

from generate import Writer
texts = Writer().write(["The Seine flows"], new_tokens=20)
"""

import json
import runpy
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

HERE = Path(__file__).absolute().parent
# In place of a token: nothing, before a shorter prompt; and the step's own last choice.
PAD, PICKED = -1, -2


class Writer:
    def __init__(self) -> None:
        self.loader = runpy.run_path(str(HERE / "loader.py"))
        self.model = self.loader["load"]()
        manifest = json.loads((HERE / "manifest.json").read_text(encoding="utf-8"))
        self.batch, self.ends, self.room = map(manifest["decoding"].get, ("batch", "ends", "room"))
        self.tokenizer = Tokenizer.from_file(str(HERE / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    def write(self, prompts: Sequence[str], new_tokens: int = 64) -> list[str]:
        """What follows each prompt, up to a token that ends a text."""
        rows = [self.tokenizer.encode(prompt).ids for prompt in prompts]
        if isinstance(prompts, str) or not all(rows):
            raise ValueError("give a list of prompts, none of them empty")
        if (longest := max(map(len, rows), default=0)) + new_tokens > self.room + 1:
            raise ValueError(
                f"a prompt of {longest} tokens and {new_tokens} new ones do not fit in the cache "
                f"of {self.room}; export again with a larger --set seq=N"
            )
        parts = (rows[at : at + self.batch] for at in range(0, len(rows), self.batch))
        written = (tokens for part in parts for tokens in self.tokens_after(part, new_tokens))
        return [self.tokenizer.decode(tokens, skip_special_tokens=False) for tokens in written]

    def tokens_after(self, rows: list[list[int]], count: int) -> list[list[int]]:
        filled, width = (rows * self.batch)[: self.batch], max(map(len, rows))
        given = np.array([[PAD] * (width - len(row)) + row for row in filled])
        self.model.reset()
        picked: list[np.ndarray] = []
        while len(picked) < count and not (picked and np.isin(picked, self.ends).any(0).all()):
            (logits,) = self.model(self.loader["from_numpy"](given, "int64")).values()
            picked.append(self.loader["to_numpy"](logits).argmax(-1))
            given = np.full((self.batch, 1), PICKED)
        texts = np.reshape(picked, (-1, self.batch)).T.tolist()[: len(rows)]
        return [list(takewhile(lambda token: token not in self.ends, text)) for text in texts]


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit('give a prompt, as in: python generate.py "The Seine flows"')
    try:
        print(*Writer().write(sys.argv[1:]), sep="\n")
    except ValueError as error:
        sys.exit(str(error))
