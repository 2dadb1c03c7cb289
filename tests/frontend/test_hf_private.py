import torch
from transformers import StoppingCriteriaList

from fxshard.frontend.hf_private import wrapped_stopping_criteria
from tests.tiny_configs import tiny


def test_stopping_criteria_are_wrapped_only_while_the_context_is_active():
    model, prompt = tiny("llama", "causal-lm"), torch.tensor([[5, 6, 7]])

    def new_tokens():
        return model.generate(prompt, do_sample=False, min_new_tokens=4, max_new_tokens=4).shape[1] - 3

    def stop_at_once(criteria):
        return StoppingCriteriaList([*criteria, lambda ids, scores: torch.ones(len(ids), dtype=torch.bool)])

    with wrapped_stopping_criteria(model, stop_at_once):
        assert new_tokens() == 1
    assert new_tokens() == 4
