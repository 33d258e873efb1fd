"""A reranker of MiniLM-L6's shape, on queries of 8 to 512 tokens with 4 passages each.

Run alone, it times all the queries under buckets, `dynamic=True` and padding to the longest. It is
a model for `crosspath tune benchmarks/reranking.py` too.
"""

import argparse
import time
from collections import Counter

import torch
import transformers

from crosspath.commands.tune.worker.traffic import best_buckets
from crosspath.paths.standalone.buckets import bucketed
from crosspath.paths.standalone.cuda_graph import graphed

NAMES = ["input_ids", "attention_mask", "token_type_ids"]


def calls(count=1000):
    """Most are short."""
    draw = torch.Generator().manual_seed(0)
    lengths = (8 * 64 ** torch.rand(count, generator=draw)).round().int().tolist()
    made = []
    for length in lengths:
        ids = torch.randint(1000, 30000, (4, length), generator=draw)
        is_passage = (torch.arange(length) >= 6).long().repeat(4, 1)
        made.append((ids, torch.ones_like(ids), is_passage))
    return made


def build():
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    config = transformers.BertConfig(num_labels=1, initializer_range=0.06, **sizes)
    return transformers.BertForSequenceClassification(config).eval(), calls(1)[0]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--buckets", type=int, default=8)
    given = parser.parse_args()
    torch.manual_seed(0)
    model = build()[0].to(given.device)
    queries = [[x.to(given.device) for x in call] for call in calls(given.queries)]
    histogram = Counter(ids.shape[1] for ids, *_ in queries)

    def padded_to(count):
        compiled = torch.compile(model, dynamic=False)
        plan = [(name, 1) for name in NAMES], [], best_buckets(histogram, count)
        return bucketed(compiled if given.device == "cpu" else graphed(compiled), NAMES, [plan])

    ways = {
        "eager": lambda: model,
        "dynamic=True": lambda: torch.compile(model, dynamic=True),
        "to the longest": lambda: padded_to(1),
        f"{given.buckets} buckets": lambda: padded_to(given.buckets),
    }
    rankings = []
    for name, make in ways.items():
        torch.compiler.reset()
        function, seconds = make(), []
        for _ in range(2):
            start = time.perf_counter()
            ranked = [function(*query).logits[:, 0].argsort().tolist() for query in queries]
            seconds.append(time.perf_counter() - start)
        rankings.append(ranked)
        same = sum(a == b for a, b in zip(ranked, rankings[0], strict=True))
        print(
            f"{name}: {1000 * seconds[1] / len(queries):.2f} ms a query, "
            f"{seconds[0] - seconds[1]:.0f} s more the first time; eager's ranking in {same}"
        )


if __name__ == "__main__":
    main()
