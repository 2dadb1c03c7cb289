"""The later tokens of a generation pass the guards, and reuse everything else."""

import gc
import weakref

import pytest
import torch

from fxshard import FxshardWarning
from fxshard.runtime import program_cache
from fxshard.runtime.interpreter import Interpreter
from tests.models import assert_near, build, split
from tests.runtime.test_generation import prompts

LAYOUTS = {
    "stages of two ranks": {"tp": 2, "pp": 2},
    "replicas": {"tp": 1, "pp": 1, "dp": 2},
    "weights on the host": {"tp": 2, "offload": "full"},
}


def logits_of(model, tokens, **settings):
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    output = model.generate(
        **prompts("llama", (3, 5)), **lengths, output_logits=True, return_dict_in_generate=True, **settings
    )
    return torch.stack(output.logits)


@pytest.fixture(scope="module")
def staged():
    model = build("llama")
    return split(model, mode="generate", tp=2, pp=2), model


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_prompt_and_the_first_token_are_set_up(layout, cache, monkeypatch):
    model, set_up, initialise = build("llama"), [], Interpreter.__init__
    sharded = split(model, mode="generate", batch=2, **LAYOUTS[layout])
    monkeypatch.setattr(Interpreter, "__init__", lambda *args: set_up.append(initialise(*args)))
    assert_near(*(logits_of(each, 7, cache_implementation=cache) for each in (sharded, model)))
    assert len(set_up) == 2


def test_a_change_to_the_model_between_two_tokens_is_followed(staged):
    def changing(model):
        def change(tokens, scores):
            model.model.norm.variance_epsilon = 1.0 if tokens.shape[1] in (8, 9) else 1e-6
            return scores

        return logits_of(model, 8, logits_processor=[change])

    got, want = map(changing, staged)
    assert_near(got, want)
    assert not torch.allclose(want[4], logits_of(staged[1], 8)[4], atol=1e-3)


EDITS = {
    "in place": lambda weight: weight.mul_(2),
    "through data": lambda weight: weight.data.mul_(2),
    "new data": lambda weight: setattr(weight, "data", 2 * weight.detach()),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    "layout", [{"tp": 2, "pp": 1}, {"dp": 2}, {"dp": 2, "zero": 2, "mode": "train"}], ids=str
)
def test_a_write_to_the_weights_between_two_tokens_reaches_their_copies(layout, edit):
    def editing(model):
        def double_the_weights(tokens, scores):
            for weight in model.parameters() if tokens.shape[1] == 8 else ():
                EDITS[edit](weight)
            return scores

        return logits_of(model, 6, logits_processor=[double_the_weights])

    sharded = split(build("llama"), **{"mode": "generate", "batch": 2} | layout).eval()
    assert_near(editing(sharded), editing(build("llama")))
    assert {type(weight) for weight in sharded.parameters()} == {torch.nn.Parameter}


def test_tokens_that_are_each_traced_anew_leave_no_programs_behind(monkeypatch):
    monkeypatch.setattr(program_cache, "MOST_TRACES", 1)
    sharded, programs = split(build("llama", num_hidden_layers=1), mode="generate", gpus=1), weakref.WeakSet()

    def retag(tokens, scores):
        sharded.model.norm.tag = str(tokens.shape)
        programs.update(sharded._engine._steps)
        gc.collect()
        assert len(programs) <= 4
        return scores

    with pytest.warns(FxshardWarning, match="traced anew"):
        logits_of(sharded, 7, logits_processor=[retag])


def test_guidance_takes_turns_between_two_caches(staged):
    negative = {"guidance_scale": 1.5, "negative_prompt_ids": prompts("llama", (4, 4))["input_ids"]}
    assert_near(*(logits_of(each, 6, **negative) for each in staged))


def test_a_step_that_fails_halfway_leaves_nothing_for_the_next(staged, monkeypatch):
    sharded, _ = staged
    ids = prompts("llama", (5, 5))["input_ids"]

    def fail_aside(tokens, scores):
        """Make the same kind of step on another cache, and let it fail once the last stage has run."""
        cache = sharded(ids, use_cache=True).past_key_values
        sharded(ids[:, :1], cache=cache)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Interpreter, "_gather_results", lambda self: 1 / 0)
            sharded(ids[:, 1:2], cache=cache)
        assert_near(*(second_token(each) for each in staged))
        return scores

    def second_token(each):
        return each(ids[:, 2:3], cache=each(ids, use_cache=True).past_key_values).logits

    logits_of(sharded, 1, logits_processor=[fail_aside])


def test_no_input_of_a_step_outlives_it(staged):
    sharded, _ = staged
    ids = prompts("llama", (5, 5))["input_ids"]

    def step_aside(tokens, scores):
        cache = sharded(ids, use_cache=True).past_key_values
        for _ in range(3):
            token = ids[:, :1].clone()
            inputs = [weakref.ref(token), weakref.ref(cache.layers[0].keys)]
            sharded(token, cache=cache)
            del token
            assert [x() for x in inputs] == [None, None]
        return scores

    logits_of(sharded, 1, logits_processor=[step_aside])
