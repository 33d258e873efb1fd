import json

import pytest

import crosspath
from crosspath.engine.settings import read_options

SMALL = ("--set", "dim=16", "--set", "seq=4", "--paths", "eager", "--device", "cpu")


def test_shards_cover_each_model_once():
    shards = [
        read_options({"shard": f"{index}/2"}).recipes(["mlp", "vit", "t5"]) for index in (1, 2)
    ]
    assert [[recipe.name for recipe in shard] for shard in shards] == [["mlp", "t5"], ["vit"]]


@pytest.mark.parametrize("options", [{"shard": "0/2"}, {"shard": "1/3"}, {"resume": True}])
def test_a_shard_or_resume_that_cannot_work_is_refused(options):
    with pytest.raises(crosspath.CrosspathError, match=f"--{next(iter(options))}"):
        crosspath.run(["mlp", "llama"], **options)


def test_resuming_redoes_only_the_model_that_was_cut_short(project):
    command = ("run", "mlp", "attention", "rmsnorm", "--shard", "1/2", "--out", "run", *SMALL)
    assert project.cli(*command, "--resume").returncode == 0
    file = project.root / "run/run.json"
    stored = json.loads(file.read_text())
    assert stored["environment"]["finished"] == ["mlp", "rmsnorm"]
    stored["environment"]["finished"].pop()
    file.write_text(json.dumps(stored | {"complete": False}))
    refused = project.cli(*command, "--resume", "--seed", "1")
    assert refused.returncode == 2 and "another seed" in refused.stderr
    assert project.cli(*command, "--resume").returncode == 0
    rows = zip(stored["results"], crosspath.load("run").results, strict=True)
    assert [before["samples_ms"] == after.samples_ms for before, after in rows] == [True, False]
