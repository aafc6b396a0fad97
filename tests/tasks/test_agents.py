"""Agents on the real `openai` client, against a sampler that says what it is told to."""

import asyncio
import json
import random
import sys
from types import SimpleNamespace

import httpx
import openai
import pytest
from recited import Reciter, call
from transformers.utils import get_json_schema

import nibble
from nibble.errors import Refusal
from nibble.sampling import Rollout
from nibble.tasks.user import relay
from nibble.tasks.user.lane import Lane
from nibble.train.rl import patience
from nibble.train.rl.credit import token_advantages

STRICT = {"reward_retries": 0, "max_failure_share": 0}
HTTP = httpx.Client()  # A new client would read the certificates again.
TOOL_AGENT = """
import json, openai
TOOLS = json.loads({tools!r})

{kind}def agent(base_url, api_key, model, prompt, **row):
    client = openai.{client}(base_url=base_url, api_key=api_key)
    messages = [{{"role": "user", "content": prompt}}]
    while True:
        reply = {wait}client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        if not (message := reply.choices[0].message).tool_calls:
            return {{"reward": float(message.content == "5"), "number": row["number"]}}
        messages.append(message)
        for call in message.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({{"role": "tool", "tool_call_id": call.id, "content": str(total)}})
"""


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def user(text):
    return {"role": "user", "content": text}


def chat(base_url, messages, **more):
    answer = HTTP.post(f"{base_url}/chat/completions", json={"messages": messages, **more})
    return [choice["message"] for choice in answer.raise_for_status().json()["choices"]]


def played(collector, count=1):
    [group] = collector.play(collector.task.prompts[:1], count, seed=0)
    return group


def trained(template, example):
    tokens = zip(example.completion, example.mask or [True] * len(example.completion), strict=True)
    return template.tokenizer.decode([token for token, is_on in tokens if is_on])


@pytest.mark.parametrize("is_async", [False, True])
def test_an_agent_with_a_tool_leaves_the_tokens_that_the_built_in_tools_do(collector, code, is_async):
    parts = ("async ", "AsyncOpenAI", "await ") if is_async else ("", "OpenAI", "")
    source = TOOL_AGENT.format(
        tools=json.dumps([get_json_schema(add)]), **dict(zip(("kind", "client", "wait"), parts, strict=True))
    )
    turns = [call("add", '{"a":2,   "b":3}'), "5"]  # The template would space it otherwise.
    [built_in] = played(
        collector(lambda completions, **_: [1.0] * len(completions), turns, tools=[add])
    ).trajectories
    for trajectory in played(collector(code(source, "agent"), turns, **STRICT), count=3).trajectories:
        assert trajectory.examples() == built_in.examples()
        assert (trajectory.score.reward, trajectory.score.metrics["info/number"]) == (1, 0)


def test_sampled_tokens_stay_as_they_are_though_their_text_encodes_otherwise(
    collector, template, monkeypatch
):
    half = template.encode("é")[:1]
    odd = Rollout([*half, template.end_of_turn], [-1.0, -2.0])
    monkeypatch.setattr(Reciter, "_say", lambda *_: odd)

    def agent(base_url):
        [first] = chat(base_url, [user("One")])
        chat(base_url, [user("One"), first, user("Two")])
        return 1

    [example] = played(collector(agent, **STRICT), 2).trajectories[0].examples()
    assert [
        token for token, is_on in zip(example.completion, example.mask, strict=True) if is_on
    ] == odd.tokens * 2


def test_calls_that_extend_none_are_branches_with_the_same_advantage(collector, template):
    rewards = iter([0.0, 1.0])

    def agent(base_url):
        [plan] = chat(base_url, [user("Plan")])
        chat(base_url, [user("Aside")], n=2)
        chat(base_url, [user("Plan"), plan | {"content": "edited"}, user("Go")])
        chat(base_url, [user("Plan"), plan, user("Go")])
        chat(base_url, [user("Plan"), plan, user("Or go")])
        return next(rewards)

    own = collector(agent, list("abcdef"), **STRICT)
    group = played(own, count=2)
    examples = group.trajectories[0].examples()
    assert [trained(template, each).replace("<|im_end|>", "") for each in examples] == [
        "b",
        "c",
        "d",
        "ae",
        "f",
    ]
    assert "assistant\na<|im_end|>" in template.tokenizer.decode(examples[-1].prompt)
    low, high = sorted(token_advantages(group, own.settings).view(2, -1).tolist())
    assert len(set(low)) == len(set(high)) == 1 and low[0] == -high[0] < 0


def test_streams_and_the_routes_for_text_and_tokens_are_recorded_too(collector, template):
    def agent(base_url, api_key, model):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        assert [each.id for each in client.models.list()] == [model]
        asked = {"messages": [user("Hi")], "stream": True, "extra_body": {"return_token_ids": True}}
        [chunk] = client.chat.completions.create(model=model, **asked)
        tokens = chunk.prompt_token_ids + chunk.choices[0].token_ids + [65]
        answer = HTTP.post(base_url.removesuffix("v1") + "inference/v1/generate", json={"token_ids": tokens})
        text = HTTP.post(f"{base_url}/completions", json={"prompt": "x", "stop": "!"}).json()["choices"][0][
            "text"
        ]
        return (chunk.choices[0].delta.content, len(answer.json()["choices"][0]["token_ids"]), text) == (
            "a",
            3,
            "c",
        )

    trajectory = played(collector(agent, ["a", "bb", "c!"], **STRICT), 2).trajectories[0]
    assert trajectory.score.reward == 1
    assert [trained(template, each) for each in trajectory.examples()] == [
        "a<|im_end|>bb<|im_end|>",
        "c!<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("settings", "limit"), [({"max_turns": 2}, "max_turns"), ({"max_length": 400}, "max_length")]
)
@pytest.mark.parametrize(("manner", "reward"), [("raises", 0), ("returns", 0.5), ("insists", 0)])
def test_an_agent_that_outgrows_a_limit_is_cut_and_not_dropped(collector, settings, limit, manner, reward):
    def agent(base_url):
        messages = []
        while True:
            messages.append(user("x" * 100))
            try:
                messages += chat(base_url, messages)
            except httpx.HTTPStatusError:
                if manner == "raises":
                    raise
                if manner == "returns":
                    return 0.5

    group = played(collector(agent, ["a"] * 9, max_tokens=8, **STRICT, **settings), 2)
    assert [(each.cut_by, each.score.reward, len(each.turns)) for each in group.trajectories] == [
        (limit, reward, 2)
    ] * 2


def test_an_agent_that_failed_is_given_the_same_answers_again(collector):
    heard = []

    def agent(base_url):
        heard.append(chat(base_url, [user("Hi")])[0]["content"])
        return 1 / (len(heard) > 1)

    [trajectory] = played(collector(agent)).trajectories
    assert (trajectory.text, set(heard)) == ("a", {"a"}) and len(heard) > 1


def test_agents_that_wait_for_one_another_all_finish(collector, monkeypatch, capsys):
    monkeypatch.setattr(patience, "SHARE_OF_THE_LIMIT", 0.005)
    sandbox = asyncio.Lock()

    async def agent(base_url):
        async with sandbox:
            await asyncio.gather(*(asyncio.to_thread(chat, base_url, [user(text)]) for text in "xy"))
        return 1

    assert [len(each.turns) for each in played(collector(agent, **STRICT), 3).trajectories] == [2] * 3
    assert capsys.readouterr().err.count("some may be waiting for others") == 1


def test_a_reward_function_may_judge_an_agent_and_may_have_a_column_named_base_url(collector):
    def judge(completions, base_url=None):
        return [10.0 * (chat[-1]["content"] == "a") for chat in completions]

    group = played(collector([lambda base_url: len(chat(base_url, [user("Hi")])), judge], **STRICT), 2)
    assert group.rewards.tolist() == [11, 11]


async def blocking(base_url):
    openai.OpenAI(base_url=base_url, api_key="any").chat.completions.create(
        model="any", messages=[user("Hi")]
    )


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda base_url: 1, "the agent ended with no answer from the model"),
        (lambda base_url: chat(base_url, [user("Hi")]) and None, "returned None as the reward"),
        (lambda base_url: chat(base_url, [user("Hi")]) and {"score": 1}, "has no 'reward'"),
        (lambda base_url, level: 1, "needs 'level', but the row has"),
        (lambda base_url: chat(base_url[:30] + "/v1", [user("Hi")]), "404 Not Found"),
        (blocking, "in an `async` agent use an async client"),
    ],
)
def test_an_agent_that_cannot_work_is_refused_with_the_cause(collector, agent, message, monkeypatch):
    monkeypatch.setattr(relay, "SECONDS_BLOCKED", 0.05)
    with pytest.raises(Refusal, match=message):
        played(collector(agent, **STRICT))


@pytest.mark.slow
def test_an_agent_learns_on_the_engine_and_a_run_repeats(small_llama, tmp_path):
    def agent(base_url):
        [first] = chat(base_url, [user("yes")], max_tokens=1)
        [second] = chat(base_url, [user("yes"), first, user("no")], max_tokens=1)
        return sum(each["content"].isascii() and each["content"].isalpha() for each in (first, second)) / 2

    settings = {
        "steps": 8,
        "groups": 1,
        "group_size": 16,
        "lr": 0.01,
        "evaluation_samples": 0,
        "max_step_kl": None,
    }
    logs = []
    for name in ("one", "other"):
        nibble.rl(
            small_llama,
            agent,
            None,
            tmp_path / name,
            model={"device": "cpu"},
            **settings,
        )
        logs.append(list(map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())))
    rewards = [[line["reward_mean"] for line in log] for log in logs]
    assert rewards[0] == rewards[1] and rewards[0][-1] > 2 * rewards[0][0]


def test_an_episode_leaves_torch_alone_while_another_thread_imports_it(monkeypatch):
    half = SimpleNamespace(__spec__=SimpleNamespace(_initializing=True), default_generator="would crash")
    monkeypatch.setitem(sys.modules, "torch", half)
    with Lane(7).own_generators():
        assert random.random() == random.Random(7).random()
