"""The kernels in Inductor's wrapper. An export's loader holds this text, so it stands alone."""

import ast
import hashlib
import re
import textwrap


def kernel_digest(source: str) -> str:
    """Of what it computes, and so not of a Triton kernel's name, or of the device's particulars."""
    types = re.search(r"'signature': (\{.*?\})", source)
    body = re.sub(r"def \w+", "def", source[max(0, source.find("@triton.jit")) :], count=1)
    return hashlib.sha256(f"{types and types[1]}{body.strip()}".encode()).hexdigest()[:16]


def kernel_sources(code: str) -> dict[str, str]:
    """Each kernel stands in the wrapper as `NAME = async_compile.KIND(..., SOURCE)`."""
    sources = _inline_sources(code)
    for statement in ast.parse(code).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(_, [_, ast.Constant(str(source)), *_])):
                sources[name] = textwrap.dedent(source).strip("\n") + "\n"
    return sources


def _inline_sources(code: str) -> dict[str, str]:
    """From torch 2.16, a Triton kernel is plain code in the wrapper, under a comment."""
    sources = {}
    for section in code.partition("\nasync_compile.wait")[0].split("\n# kernel path:")[1:]:
        source = re.sub(r"\A.*\n(#.*\n)*", "", section).strip("\n") + "\n"
        defined = re.search(r"^@triton_heuristics.*?^def (\w+)", source, re.MULTILINE | re.DOTALL)
        if defined and "async_compile.triton" not in source:
            sources[defined[1]] = re.sub(r"filename=os\.path.*", "filename=__file__,", source)
    return sources
