"""`eval`, `chat` and the server answer with offloaded experts as they do with resident ones."""

import pytest
from serving import client_of, serving
from tiny_models import adapted

import nibble
from nibble.api.chat import ChatSettings, Conversation
from nibble.checkpoint.adapter import save_adapter
from nibble.model.loading.expert_cache import ExpertCache
from nibble.model.lora.adapters import extract_adapter

CHAT = [{"role": "user", "content": "yes"}, {"role": "assistant", "content": "no no yes"}]


@pytest.fixture(scope="module")
def adapters(three_sparse_layers, tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("adapters"), ("each", "shared-outer")
    for experts in kinds:
        save_adapter(folder / experts, extract_adapter(adapted(three_sparse_layers, experts), "base"))
    return [folder / experts for experts in kinds]


def evaluate(base, adapters, model):
    def token_sum(completion_ids, **_):
        return [sum(ids) for ids in completion_ids]

    losses = nibble.evaluate(base, data=[{"messages": CHAT}], adapter=adapters, model=model)
    rewards = nibble.evaluate(base, token_sum, [{"prompt": "a"}], adapter=adapters, max_tokens=4, model=model)
    return [(x["loss"], y["reward_mean"]) for x, y in zip(losses, rewards, strict=True)]


def chat(base, adapters, model):
    answers = []
    for adapter in adapters:
        talk, said = Conversation(str(base), adapter, None, ChatSettings(max_tokens=6, model=model)), []
        talk.say("yes", said.append), talk.say("no", said.append)
        answers.append([ord(letter) for letter in "".join(said)])
    return answers


def serve(base, adapters, model):
    asked = {"messages": CHAT[:1], "max_tokens": 4, "seed": 0, "logprobs": True}
    with (
        serving(base, adapters, {"model": model}) as server,
        client_of(server.url) as client,
    ):
        answers = [client.chat.completions.create(model=str(each), **asked) for each in adapters]
    return [[entry.logprob for entry in answer.choices[0].logprobs.content] for answer in answers]


@pytest.mark.parametrize("command", [evaluate, chat, serve])
def test_each_adapter_answers_as_over_the_resident_model(three_sparse_layers, adapters, monkeypatch, command):
    fetched, bring = set(), ExpertCache.bring
    monkeypatch.setattr(ExpertCache, "bring", lambda *given: fetched.add(given[1]) or bring(*given))
    expected = command(three_sparse_layers, adapters, {"device": "cpu"})
    assert not fetched and expected[0] != expected[1]
    found = command(
        three_sparse_layers, adapters, {"device": "cpu", "offloaded_layers": 3, "offload_lora": True}
    )
    assert fetched == {0, 1, 2}
    for one, other in zip(found, expected, strict=True):
        assert one == pytest.approx(other, rel=1e-4)
