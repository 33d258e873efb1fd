"""What stands in for the text in a captured call, which can be a user's prompt."""

import os
import random
import re
import string
from collections.abc import Collection

from crosspath.models.workload.tree import leaves
from crosspath.models.workload.workload import Inputs

_SHORTEST_TEXT = 8
# By the bytes that it takes.
_WIDE = {2: "àéîõüçñßøå", 3: "あいうえおかきくけこ", 4: "🌑🌒🌓🌔🌕🌖🌗🌘"}
_SALT = os.urandom(16).hex()


def fillers(inputs: Inputs, models_own: Collection[str]) -> dict[str, str]:
    """A word or a pattern chooses what the model does, as does a string that the model holds."""
    strings = {leaf for _, leaf in leaves(inputs) if type(leaf) is str}
    return {text: _filler(text) for text in strings if is_prose(text) and text not in models_own}


def is_prose(text: str) -> bool:
    has_words = bool(re.search(r"\s", text)) or not text.isascii()
    is_einsum = re.fullmatch(r"[\w ,.()]*->[\w ,.()]*", text)
    return len(text.encode(errors="replace")) >= _SHORTEST_TEXT and has_words and not is_einsum


def _filler(text: str) -> str:
    """As many characters and bytes. Texts that were equal, or that differed, still do."""
    draw = random.Random(_SALT + ascii(text)).choice

    def like(character: str) -> str:
        if not character.isascii():
            return draw(_WIDE[len(character.encode(errors="surrogatepass"))])
        if character.isalnum():
            return draw(string.digits if character.isdigit() else string.ascii_lowercase)
        return character

    return "".join(map(like, text))
