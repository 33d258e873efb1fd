"""Inductor as `run` compiles it, with the hooks that note its kernels, against Inductor alone."""

import argparse

from planting import planted

import crosspath
from crosspath.base import stats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="llama")
    parser.add_argument("--dtype")
    flags = parser.parse_args()
    with planted("plain_compile_path", "plain"):
        # Cold, because only crosspath's own path would find the kept C++ header.
        run = crosspath.run(
            flags.model, paths="inductor,plain", dtype=flags.dtype, cold=True, progress=False
        )
    noted, plain = run.results
    ratio = stats.speedup(plain.samples_ms, noted.samples_ms, True)
    print(f"latency ratio {ratio.median:.3f} ({ratio.low:.3f} to {ratio.high:.3f})")
    print(f"compile {noted.compile_s:.1f} s against {plain.compile_s:.1f} s", *noted.warnings)


if __name__ == "__main__":
    main()
