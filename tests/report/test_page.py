import json
from html.parser import HTMLParser

import numpy as np
import pytest

from nibble.errors import Refusal
from nibble.report.curves import running_mean

MARKUP = "</pre><script>alert(1)</script> {{ 6 * 7 }} &amp; $x^$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sections, self.text, self.inside = set(), [], "", False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "section":
            self.sections, self.inside = [*self.sections, ""], True

    def handle_endtag(self, tag):
        self.inside &= tag != "section"

    def handle_data(self, data):
        self.text += data
        if self.inside:
            self.sections[-1] += data


def episode(step, prompt, text, **fields):
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": text, "reward": 0.25}]
    return {"step": step, "prompt": prompt, "reward": step / 8, "messages": messages, **fields}


def write_episodes(folder, episodes):
    (folder / "samples.jsonl").write_text("".join(json.dumps(line) + "\n" for line in episodes))


def test_an_early_episode_stands_beside_a_late_one_of_its_prompt_with_each_reward(folder, nibble):
    folder.log("run", "rl", [{"reward_mean": step / 8, "reward/tidy": 1} for step in range(8)])
    episodes = [episode(n, p, f"text {n}", rewards={"tidy": 0.75}) for n, p in enumerate("abcdefbh", 1)]
    write_episodes(folder.path / "run", episodes)
    nibble("report", folder.path / "run")
    page = Page(folder.path / "run/report.html")
    early, late = page.sections
    assert all(part in early for part in ("Step 2: b", "text 2", "assistant, reward 0.25", "tidy 0.75"))
    assert "text 7" in late and "reward 0.875" in late
    assert all(f"text {step}" in page.text for step in range(1, 9))


def test_every_text_and_name_stays_text(folder, nibble, tmp_path):
    folder.log("<b>$a^$", "rl", [{"reward_mean": 1, f"reward/{MARKUP}": 1}])
    folder.log("_other", "rl", [{"reward_mean": 1}])
    line = episode(1, MARKUP, MARKUP, rewards={MARKUP: 1})
    line["messages"][0]["role"] = '"><video>'
    write_episodes(folder.path / "<b>$a^$", [line])
    nibble("report", folder.path / "<b>$a^$", folder.path / "_other", "--out", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not page.tags & {"script", "video", "b"}
    assert page.sections[0].count(MARKUP) == 3


def test_runs_of_either_kind_are_compared_and_their_folders_left_alone(folder, nibble, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder.log("a/rl", "rl", [{"reward_mean": step} for step in range(20)])
    folder.log("b/rl", "rl", [{"reward_mean": 2}] * 60)
    folder.sft("sft", 1.0)
    before = sorted(folder.path.rglob("*"))
    printed = nibble("report", *(folder.path / name for name in ("a/rl", "b/rl", "sft"))).splitlines()
    printed = [" ".join(line.split()) for line in printed]
    assert {"differs in a/rl b/rl sft", "steps 20 60 10"} <= set(printed) and "clip_grad" not in str(printed)
    assert [*printed[1:4], printed[-1]] == [
        "a/rl 20 0.5 to 18.5 - -",
        "b/rl 60 2 to 2 - -",
        "sft 10 - 3 to 2.1 3 to 1",
        "Report: comparison.html",
    ]
    differing = Page(tmp_path / "comparison.html").text.partition("Where they differ")[2]
    assert "steps206010" in differing and "clip_grad" not in differing
    assert sorted(folder.path.rglob("*")) == before


def test_a_run_without_episodes_shows_its_best_samples_and_a_damaged_line_is_named(folder, nibble):
    folder.rl("run", [1, 2, 3], best_sample=["first", None, "last\ud83d"])
    (folder.path / "run/samples.jsonl").write_text('{"mine": true}\n')
    assert "samples.jsonl: line 1 is not an episode" in nibble("report", folder.path / "run")
    early, late = Page(folder.path / "run/report.html").sections
    assert "first" in early and "last" in late


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run run", "run is given twice"),
        ("run .", "has no metrics.jsonl"),
        ("run --out notes.html", "did not write it"),
        ("run other --reference", "takes one folder"),
    ],
)
def test_a_wrong_request_is_refused_and_loses_nothing(folder, nibble, monkeypatch, arguments, cause):
    folder.rl("run", [1])
    monkeypatch.chdir(folder.path)
    (folder.path / "notes.html").write_text("mine")
    with pytest.raises(Refusal, match=cause):
        nibble("report", *arguments.split())
    assert (folder.path / "notes.html").read_text() == "mine"


def test_the_running_mean_keeps_a_straight_line_and_both_ends():
    assert running_mean(np.arange(9.0), 5) == pytest.approx(np.arange(9.0))
    assert running_mean(np.array([0.0, 3, 0, 0, 6]), 3) == pytest.approx([0, 1, 1, 2, 6])


def test_the_order_of_a_loras_targets_is_no_difference(folder, nibble, tmp_path):
    for name, targets in {"a": ["up_proj", "down_proj"], "b": ["down_proj", "up_proj"]}.items():
        folder.log(name, "rl", [{"reward_mean": 1}])
        record = json.loads((file := folder.path / name / "run.json").read_text())
        record["settings"]["lora"] = {"targets": targets}
        file.write_text(json.dumps(record))
    said = nibble("report", folder.path / "a", folder.path / "b", "--out", tmp_path / "page.html")
    assert "The runs have the same inputs and settings." in said


@pytest.mark.parametrize("has_experts", [False, True])
def test_lora_experts_is_a_difference_only_where_it_acted(folder, nibble, tmp_path, has_experts):
    for name in ("each", "none"):
        folder.log(name, "rl", [{"reward_mean": 1}])
        record = json.loads((file := folder.path / name / "run.json").read_text())
        record["settings"]["lora"] = {"experts": name}
        file.write_text(json.dumps(record | {"adapts_experts": has_experts and name == "each"}))
    said = nibble("report", folder.path / "each", folder.path / "none", "--out", tmp_path / "page.html")
    assert ("lora.experts" in said) == has_experts


def test_an_option_that_only_one_run_was_given_is_a_difference(folder, nibble, tmp_path):
    for name in "ab":
        folder.log(name, "rl", [{"reward_mean": 1}])
    command = "report", folder.path / "a", folder.path / "b", "--out", tmp_path / "page.html"
    assert "The runs have the same inputs and settings." in nibble(*command)
    record = json.loads((file := folder.path / "b/run.json").read_text())
    record["settings"]["template_options"] = {"style": "terse"}
    file.write_text(json.dumps(record))
    assert "template_options.style - terse" in " ".join(nibble(*command).split())
