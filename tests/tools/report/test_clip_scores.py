import json
import re

from tests.support.clip import save_transformers
from tests.support.commands import shardtok_here
from tests.support.corpus import read_tar
from tests.support.operating import tokenize


def test_a_trial_shows_the_scores_and_tells_the_plan_what_they_filter(corpus, tiny_model, tmp_path):
    clip = save_transformers(tmp_path / "clip", "clip")
    trial = tokenize(corpus, tiny_model, clip=clip, limit=2, output=tmp_path / "trial")
    members = [item for tar in trial.glob("*.tar") for item in read_tar(tar).items()]
    scores = sorted(json.loads(d)["score"] for name, d in members if name.endswith("clip.json"))
    threshold = (scores[3] + scores[4]) / 2

    output = tokenize(corpus, tiny_model, clip=clip, limit=2, min_clip_score=threshold)
    assert shardtok_here("report", output, "--html", tmp_path / "page.html").returncode == 0
    page = (tmp_path / "page.html").read_text()
    assert "for 12 samples" in page and f"--min-clip-score {threshold}" in page
    assert f"<title>{scores[-1]:.2f}: " in page
    cut = page.partition("Just below the CLIP threshold")[2].partition("</section>")[0]
    assert re.findall(r"score <b>(.*?)</b>", cut) == [f"{score:.3f}" for score in scores[3::-1]]
    assert cut.count("data:image/jpeg") == cut.count(">caption ") == 4

    options = "--model", tiny_model, "--clip", clip, "--min-clip-score", threshold, "--json"
    estimate = shardtok_here("plan", "--input", corpus, "--output", output, *options).json[
        "estimate"
    ]
    assert (estimate["samples"], estimate["filtered"]) == (8, 4)

    # With the scores in the tables, the effect of another threshold is known exactly.
    lower = "--min-clip-score", (scores[1] + scores[2]) / 2, "--reuse", output, "--limit=2"
    again = shardtok_here("plan", "--input", corpus, *options, *lower).json["estimate"]
    assert (again["samples"], again["filtered"], again["reused"]) == (10, 2, 8)
