import pytest

import nibble as api
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.sampling.stops import StopStrings
from nibble.train.settings import TrainSettings

WORDS = ["a", "<", "/an", "swer>\n", "é", "x" * 9]


def decode(tokens):
    return "".join(WORDS[token] for token in tokens)


def test_a_stop_string_may_span_tokens_and_end_inside_one():
    stop, tokens = StopStrings(("</answer>", "never"), decode), [5] * 40 + [1, 2, 3]
    assert [stop.just_came(tokens[:length]) for length in range(1, 44)] == [False] * 42 + [True]
    assert stop.cut(decode([0, 1, 2, 3])) == "a</answer>"


def test_the_text_is_cut_after_the_stop_that_ends_first():
    assert StopStrings(("abcd", "bc"), decode).cut("xabcd") == "xabc"


def test_a_special_token_stops_a_sample_only_if_it_is_named_whole(glm):
    template = Template.from_settings(glm, TrainSettings())
    user = template.tokenizer.convert_tokens_to_ids("<|user|>")
    assert [StopStrings.of([s], template).just_came([user]) for s in ("<|user|>", "user")] == [True, False]


def test_generate_ends_each_sample_with_its_first_stop_string(glm, nibble):
    options = {"samples": 6, "temperature": 1.0, "max_tokens": 60}
    [whole], [cut] = (api.generate(glm, ["yes"], stop=stop, **options) for stop in (None, ["e", "7"]))
    assert cut == [StopStrings(("e", "7"), decode).cut(text) for text in whole] != whole
    flags = ("--samples=6", "--temperature=1", "--max-tokens=60", "--stop=e", "--stop=7")
    assert nibble("generate", "yes", "--model", glm, *flags) == "\n\n".join(cut).replace("\r\n", "\n") + "\n"


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}])
def test_generate_with_only_the_likeliest_token_left_is_greedy(glm, cut):
    [[greedy]] = api.generate(glm, ["yes"], max_tokens=8)
    assert api.generate(glm, ["yes"], max_tokens=8, samples=2, temperature=1.0, **cut) == [[greedy] * 2]


@pytest.mark.parametrize(
    "bad", [{"top_k": -1}, {"top_k": 0.5}, {"top_p": 0}, {"top_p": 90}, {"stop": ""}, {"stop": [3]}]
)
def test_bad_cuts_are_refused_by_name(glm, bad):
    with pytest.raises(Refusal, match=next(iter(bad))):
        api.generate(glm, ["yes"], **bad)


@pytest.mark.parametrize("asked", [{"top_p": 0.9}, {"top_k": 5}, {"samples": 2}, {}])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_generate_says_when_greedy_drawing_leaves_an_option_idle(glm, capsys, asked, temperature):
    api.generate(glm, ["yes"], max_tokens=1, temperature=temperature, **asked)
    assert ("temperature 0 is greedy" in capsys.readouterr().err) == (bool(asked) and not temperature)
