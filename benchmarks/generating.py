"""`generate` at Llama 3's shapes, with random weights: a prompt of 128 tokens, and 64 more."""

import argparse
import subprocess
import sys
import tempfile

from transformers import LlamaConfig

SHAPES = {
    "1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
IN_BOTH = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `generate`.")
    parser.add_argument("shape", choices=SHAPES)
    given, flags = parser.parse_known_args()
    config = LlamaConfig(architectures=["LlamaForCausalLM"], **SHAPES[given.shape], **IN_BOTH)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        sizes = ["--random-weights", "--set", "seq=128", "--dtype", "bfloat16"]
        command = [sys.executable, "-m", "crosspath", "generate", f"hf:{folder}", *sizes, *flags]
        return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main())
