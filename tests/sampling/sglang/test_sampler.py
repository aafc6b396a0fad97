"""The sampler against a mock server, whose model is transformers' own."""

import os
import signal
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from sampling.sglang.mock_server import KEY

from nibble.errors import Refusal
from nibble.model.load import load_model
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.sampling import Sampling
from nibble.sampling.sglang.probe import trainer_logprobs
from nibble.sampling.sglang.session import open_sglang
from nibble.sampling.sglang.settings import SglangSettings
from nibble.train.rl.update import Policy

PROMPT = [5, 6, 7]
SHORT = Sampling(3, frozenset({0}))


@pytest.fixture
def model(glm):
    return load_model(glm, None, ModelSettings(device="cpu"), LoraSettings(rank=4, alpha=8, experts="each"))


@pytest.fixture
def attach(mock, model, glm, tmp_path):
    with ExitStack() as exits:
        yield lambda **settings: exits.enter_context(
            open_sglang(mock.url, model, str(glm), SglangSettings(**settings), tmp_path)
        )


def train(model, size=0.1, seed=0):
    """Through `.data`, as a fused optimizer does, so that no version counter tells."""
    generator = torch.Generator().manual_seed(seed)
    for name, held in model.trainable.items():
        if name.endswith("_B"):
            held.parameter.data += size * torch.randn(held.parameter.shape, generator=generator)


def tokens_of(sampler, count=2, seed=0):
    return [rollout.tokens for rollout in sampler.sample([PROMPT], count, SHORT, seed)[0]]


def in_turn(*faults):
    """Applies one fault to each of the next samples."""
    left = list(faults)
    return lambda request, meta: left.pop(0)(meta) if left else None


def abort(meta):
    meta.update(finish_reason={"type": "abort", "message": "busy"}, output_token_logprobs=[[-1.0, 319, None]])


def test_rollouts_come_from_the_trainers_weights_with_their_routes(attach, model):
    train(model)
    before = [held.parameter.clone() for held in model.trainable.values()]
    prompts = [PROMPT, [9, 8, 7, 6, 5]]
    groups = attach().sample(prompts, 2, SHORT, seed=0)
    for prompt, group in zip(prompts, groups, strict=True):
        assert len({tuple(rollout.tokens) for rollout in group}) == 2
        for rollout in group:
            assert rollout.routes.shape == (len(prompt) + len(rollout.tokens) - 1, 3, 2)
            np.testing.assert_allclose(trainer_logprobs(model, prompt, rollout), rollout.logprobs, atol=1e-4)
    assert all(map(torch.equal, before, (held.parameter for held in model.trainable.values())))


def test_each_change_of_weights_gets_a_new_name_and_nothing_stays(mock, model, glm, tmp_path):
    mock.adapters["left by a killed run"] = str(tmp_path / "sampler/old"), {}
    mock.adapters["another run's"] = "/elsewhere/sampler/theirs", {}
    with open_sglang(mock.url, model, str(glm), SglangSettings(), tmp_path) as sampler:
        assert tokens_of(sampler) == tokens_of(sampler) != tokens_of(sampler, seed=1)
        assert len(mock.loaded) == 2  # The test adapter, and the real one.
        train(model, size=1e-7)
        tokens_of(sampler)
        assert len(set(mock.loaded)) == 3
        assert list(mock.adapters) == ["another run's", mock.samples[-1]["lora_path"]]
        assert [folder.name for folder in (tmp_path / "sampler").iterdir()] == mock.loaded[-1:]
    assert list(mock.adapters) == ["another run's"]
    assert not any(tmp_path.iterdir())


def test_a_rollout_is_cut_where_it_is_first_over(attach):
    sampler, prompts, sampling = attach(), [PROMPT] * 3, Sampling(6, frozenset())
    whole = sampler.sample(prompts, 1, sampling, seed=0)
    cut = sampler.sample(prompts, 1, sampling, 0, lambda number, tokens: len(tokens) >= (1, 4, 99)[number])
    for [long], [short], length in zip(whole, cut, (1, 4, 6), strict=True):
        assert (short.tokens, short.logprobs) == (long.tokens[:length], long.logprobs[:length])
        np.testing.assert_array_equal(short.routes, long.routes[: len(PROMPT) + length - 1])


def test_requests_are_in_flight_together(attach, mock):
    everybody = threading.Barrier(6, timeout=60)
    mock.on_sample = lambda *_: everybody.wait() and None
    assert len(tokens_of(attach(in_flight=6, retries=0), count=6)) == 6
    assert len({request["sampling_params"]["sampling_seed"] for request in mock.samples}) == 6


@pytest.mark.parametrize(
    ("served", "message"),
    [
        (lambda module, delta: 0 * delta, "is serving the base model"),
        (lambda module, delta: delta * (".experts." not in module), "ignores the adapter on the routed"),
        (lambda module, delta: delta * (".experts." in module), "ignores the adapter on the layers other"),
        (lambda module, delta: 2 * delta, "applies the adapter wrongly"),
    ],
)
def test_a_server_that_mistreats_adapters_is_caught_while_b_is_still_zero(attach, mock, served, message):
    mock.noise = 0.02
    mock.on_load = lambda update: {module: served(module, delta) for module, delta in update.items()}
    with pytest.raises(Refusal, match=message):
        tokens_of(attach())
    assert not mock.samples


def test_a_server_that_falls_back_to_the_base_is_caught(attach, mock, model):
    tokens_of(sampler := attach())
    mock.on_load = lambda update: {}
    train(model)
    with pytest.raises(Refusal, match="is serving the base model"):
        tokens_of(sampler)


@pytest.mark.parametrize("stale", [False, True])
def test_updates_below_the_noise_pass_until_they_add_up(attach, mock, model, stale):
    mock.noise = 0.02
    train(model)
    tokens_of(sampler := attach())
    if stale:
        mock.on_load = lambda update, frozen=mock.adapters[mock.loaded[-1]][1]: frozen

    def take_steps(count):
        for _ in range(count):
            train(model, size=0.004, seed=1)
            tokens_of(sampler, count=1)

    take_steps(1)
    with pytest.raises(Refusal, match="a stale adapter") if stale else ExitStack():
        take_steps(7)
    assert stale or len(mock.loaded) == 10


def test_ids_that_pad_the_head_are_never_sampled(attach):
    [group] = attach().sample([PROMPT], 8, Sampling(3, frozenset(), known_tokens=100), 0)
    assert 50 < max(token for rollout in group for token in rollout.tokens) < 100


def test_each_group_is_shown_once_when_it_is_whole(attach):
    seen = []
    groups = attach().sample([PROMPT, [9, 8]], 3, SHORT, 0, None, lambda came: seen.extend(came.items()))
    assert sorted(seen, key=lambda pair: pair[0]) == list(enumerate(groups))


@pytest.mark.parametrize(
    "lora", [{"experts": "shared-outer"}, {"experts": "each", "targets": ("up_proj", "o_proj")}]
)
def test_a_plainly_started_server_samples_from_any_lora(glm, mock, tmp_path, lora):
    model = load_model(glm, None, ModelSettings(device="cpu"), LoraSettings(rank=4, alpha=8, **lora))
    train(model)
    with open_sglang(mock.url, model, str(glm), SglangSettings(), tmp_path) as sampler:
        [[rollout]] = sampler.sample([PROMPT], 1, SHORT, 0)
        [(_, update)] = mock.adapters.values()
    assert {f"model.layers.1.mlp.experts.7.{name}_proj" for name in ("gate", "up", "down")} <= update.keys()
    assert trainer_logprobs(model, PROMPT, rollout) == pytest.approx(rollout.logprobs, abs=0.02)


def test_another_base_is_refused(attach, model):
    model.held["model.norm.weight"].parameter.data *= -1
    with pytest.raises(Refusal, match="another base"):
        tokens_of(attach())


@pytest.mark.parametrize(
    "info", [{"enable_lora": False}, {"max_lora_rank": 2}, {"experts_shared_outer_loras": True}]
)
def test_a_server_started_for_another_adapter_is_given_none(attach, mock, info):
    mock.info |= info
    with pytest.raises(Refusal, match=r"--set lora.rank=4 --set lora.experts=each"):
        tokens_of(attach())
    assert not mock.loaded


def test_aborted_and_failed_samples_are_sampled_again(attach, mock):
    expected = tokens_of(sampler := attach(in_flight=1))
    mock.on_sample = in_turn(abort, lambda meta: (503, {}), lambda meta: 1 / 0)
    assert tokens_of(sampler) == expected
    assert len(mock.samples) == 2 + 2 + 3


def test_retries_are_bounded(attach, mock):
    mock.on_sample = lambda request, meta: abort(meta)
    with pytest.raises(Refusal, match=r"failed 2 time.*aborted a sample \(busy\)"):
        tokens_of(attach(retries=1), count=1)
    assert len(mock.samples) == 2 * 2


def test_a_request_that_hangs_runs_out_of_time(attach, mock):
    tokens_of(sampler := attach(retries=0))
    client, released = sampler._link.client, threading.Event()
    client.settings = client.settings.model_copy(update={"request_seconds": 0.2})
    mock.on_sample = lambda *_: released.wait(60) and None
    with pytest.raises(Refusal, match="did not answer /generate in time"):
        tokens_of(sampler)
    released.set()


def test_bad_answers_are_refused(attach, mock):
    sampler = attach()
    for change, message in [
        ({"routed_experts": None}, "--enable-return-routed-experts"),
        ({"routed_experts": "AAAAAA=="}, "its routing is not"),
        ({"routed_experts": "A" * 160}, "does not give each token 2 of 8 experts"),
        ({"output_token_logprobs": [[None, 1, None]]}, "missing or not finite"),
        ({"output_token_logprobs": []}, "missing or not finite"),
    ]:
        mock.on_sample = lambda request, meta, change=change: meta.update(change)
        with pytest.raises(Refusal, match=message):
            sampler.sample([PROMPT], 1, Sampling(3, frozenset()), seed=0)


def test_without_replay_no_routes_are_needed(attach):
    [[rollout]] = attach(replay=False).sample([PROMPT], 1, SHORT, seed=0)
    assert rollout.routes is None


@pytest.mark.parametrize("prompt", [[], [5, 320], [-1]])
def test_a_token_that_would_end_the_server_is_never_sent(attach, mock, prompt):
    with pytest.raises(Refusal, match="outside the model's 320"):
        attach().sample([prompt], 1, SHORT, seed=0)
    assert not mock.calls["/generate"]


def test_a_server_that_comes_back_gets_the_adapter_again(attach, mock, model):
    train(model)
    expected = tokens_of(sampler := attach(in_flight=1, retries=1))

    def die(meta):
        mock.stop()
        threading.Timer(0.5, mock.start).start()
        raise ConnectionError

    mock.on_sample = in_turn(lambda meta: None, die)
    assert tokens_of(sampler) == expected
    mock.adapters.clear()  # A restart that no request saw.
    assert tokens_of(sampler) == expected
    assert len(mock.loaded) == 3 * 2


def test_a_run_that_is_told_to_stop_does_not_wait_for_a_dead_server(mock, model, glm, tmp_path):
    heard, settings = [], SglangSettings(retries=1)
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        with open_sglang(mock.url, model, str(glm), settings, tmp_path) as sampler:
            os.kill(os.getpid(), signal.SIGTERM)
            assert tokens_of(sampler)  # The step goes on while it can.
            mock.stop()
            with pytest.raises(Refusal, match="told to stop"):
                tokens_of(sampler)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [signal.SIGTERM]


def test_the_wait_for_a_server_is_bounded(attach, mock):
    mock.stop()
    with pytest.raises(Refusal, match=r"not healthy within 0.3 s \(sglang.start_seconds\)"):
        attach(start_seconds=0.3)


def test_no_error_shows_the_key(attach, mock, monkeypatch):
    mock.on_sample = lambda *_: (400, {"error": f"your header was {KEY}"})
    with pytest.raises(Refusal, match="your header was <key>"):
        tokens_of(attach())
    monkeypatch.setenv("NIBBLE_SGLANG_KEY", "not-the-key-of-the-server")
    with pytest.raises(Refusal, match=r"not started with the admin key in NIBBLE_SGLANG_KEY$"):
        tokens_of(attach())


def test_a_run_whose_server_stays_away_saves_and_resumes(nibble, rl, metrics, mock, glm, tmp_path):
    settings = {"group_size": 3, "max_tokens": 4, "sglang.return_seconds": 0.2, "sglang.retries": 1}
    arguments = rl(glm, mock.url, 3, settings | {"sglang.in_flight": 1})

    def die_in_the_third_step(request, meta):
        if len(mock.samples) == 2 * 3 + 2:
            mock.stop()
            raise ConnectionError

    mock.on_sample = die_in_the_third_step
    with pytest.raises(Refusal, match=r"sglang\.return_seconds"):
        nibble(*arguments)
    first_two = metrics()
    mock.start()
    nibble(*arguments)
    assert metrics()[:2] == first_two
    assert [row["rollouts"] for row in metrics()] == [3, 6, 9]
    assert max(row["logprob_gap"] for row in metrics()) < 1e-4
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_draw_ahead_keeps_its_weights_until_it_is_over(attach, mock, model):
    train(model)
    (sampler := attach()).publish(7)
    expected, released, still_loaded = tokens_of(sampler), threading.Event(), []

    def hold(request, meta):
        released.wait(60)
        still_loaded.append(request["lora_path"] in mock.adapters)

    mock.on_sample = hold
    wait = sampler.start([PROMPT], 2, SHORT, seed=0)
    assert not still_loaded
    train(model, seed=1)
    sampler.publish(8)
    threading.Timer(0.5, released.set).start()
    [[newer]] = sampler.sample([PROMPT], 1, SHORT, seed=0)
    [older] = wait()
    assert [rollout.tokens for rollout in older] == expected and still_loaded == [True] * 3
    assert [rollout.version for rollout in (*older, newer)] == [7, 7, 8]


LAGGED = {"group_size": 3, "max_tokens": 3, "max_lag": 1}


def test_the_server_draws_the_next_batch_while_the_trainer_updates(
    nibble, rl, metrics, mock, glm, monkeypatch
):
    """Each side waits for the other to be in the middle of its work."""
    meeting, update = threading.Barrier(2, timeout=60), Policy.update

    def meet(request, meta):
        if len(mock.samples) in (4, 7, 10):
            meeting.wait()

    mock.on_sample = meet
    monkeypatch.setattr(Policy, "update", lambda *given: (meeting.wait(), update(*given))[1])
    nibble(*rl(glm, mock.url, 3, LAGGED | {"sglang.in_flight": 1, "sglang.retries": 0}))
    assert [row["lag"] for row in metrics()] == [0, 1, 1]
    moved = [row["grad_norm"] > 0 for row in metrics()]
    assert [row["logprob_gap"] > 1e-3 for row in metrics()] == [False, *moved[:2]] and any(moved[:2])
    assert not mock.adapters


def test_a_draw_ahead_that_fails_is_made_in_its_own_step(nibble, rl, metrics, mock, glm):
    mock.on_sample = lambda request, meta: abort(meta) if len(mock.samples) == 9 else None
    output = nibble(*rl(glm, mock.url, 3, LAGGED | {"sglang.in_flight": 1, "sglang.retries": 0}))
    assert "sampling ahead failed" in output
    assert [(row["rollouts"], row["lag"]) for row in metrics()] == [(3, 0), (6, 1), (9, 0)]
    seeds = [request["sampling_params"]["sampling_seed"] for request in mock.samples]
    assert seeds[6:9] == seeds[9:12] and len(set(seeds[:9])) == 9


def test_a_saved_state_holds_the_draw_ahead_with_its_routes(nibble, rl, metrics, mock, glm):
    def figures():
        return [
            {key: row[key] for key in row if not key.endswith(("seconds", "_per_second", "peak_gb"))}
            for row in metrics()
        ]

    nibble(*rl(glm, mock.url, 3, LAGGED))
    unbroken = figures()
    nibble(*rl(glm, mock.url, 2, LAGGED), "--fresh")
    nibble(*rl(glm, mock.url, 3, LAGGED))
    assert figures() == unbroken


def test_episodes_go_on_where_they_were_when_the_server_forgets_the_adapter(nibble, rl, metrics, mock, glm):
    arguments = rl(glm, mock.url, 2, {"group_size": 3, "max_tokens": 2}, "Echo")
    nibble(*arguments)
    unbroken = [(row["rewards"], row["info/steps"]) for row in metrics()]
    assert all(row["logprob_gap"] < 1e-4 and row["turns"] == 3 and row["grad_norm"] > 0 for row in metrics())
    mock.samples.clear()
    mock.on_sample = lambda request, meta: mock.adapters.clear() if len(mock.samples) == 5 else None
    loaded = len(mock.loaded)
    nibble(*arguments, "--fresh")
    assert [(row["rewards"], row["info/steps"]) for row in metrics()] == unbroken
    assert len(mock.loaded) > 2 * loaded


def test_the_next_episodes_are_played_during_the_update_or_failing_that_in_their_own_step(
    nibble, rl, metrics, mock, glm, monkeypatch
):
    """A round has nine turns. The second round's last meets the update, and the third round fails."""
    meeting, update = threading.Barrier(2, timeout=60), Policy.update

    def meet(request, meta):
        if len(mock.samples) == 18:
            meeting.wait()
        elif len(mock.samples) == 23:
            abort(meta)

    def meet_and_update(policy, step, groups):
        if step == 1:
            meeting.wait()
        return update(policy, step, groups)

    mock.on_sample = meet
    monkeypatch.setattr(Policy, "update", meet_and_update)
    output = nibble(*rl(glm, mock.url, 3, LAGGED | {"sglang.in_flight": 1, "sglang.retries": 0}, "Echo"))
    assert [(row["lag"], row["turns"]) for row in metrics()] == [(0, 3), (1, 3), (0, 3)]
    assert output.count("sampling ahead failed") == 1 and metrics()[1]["logprob_gap"] > 1e-3
