"""Four ranks whose replicas divide a mixture's experts."""

import torch
from torch.testing import assert_close

from tests.expert_layouts import EXPERTS, balanced_mixture, mixture, with_divided_experts
from tests.models import assert_near, assert_same_gradients, batch
from tests.runtime.test_saving_kept_weights import assert_resumes


def divided_experts(folder):
    """Of three rows, the second replica has a microbatch too few. Then a replica has no expert."""
    model = balanced_mixture()
    cut_twice = with_divided_experts(model, tp=2, dp=2, zero=1, microbatches=2, recompute="full")
    trained = assert_same_gradients(cut_twice, model, batch("mixtral", 3, labels=True))
    assert_near(cut_twice.clip_grad_norm_(0.1), torch.nn.utils.clip_grad_norm_(trained.parameters(), 0.1))
    cut_twice.zero_grad()
    wide = with_divided_experts(model, dp=4, zero=0, microbatches=1)
    assert len(wide.get_parameter(f"{EXPERTS}.down_proj")) == (wide._engine.backend.rank > 0)
    assert_same_gradients(wide, model, batch("mixtral", labels=True), ordinary=True)
    wide.zero_grad()
    assert_resumes(folder / "experts", iter([cut_twice, wide]))
    cut_twice.save_pretrained(folder / "mixture", state_dict=cut_twice.state_dict())
    saved = type(model).from_pretrained(folder / "mixture").state_dict()
    assert_close(dict(saved), cut_twice.full_state_dict(), rtol=0, atol=0)


def experts_for_one_prompt(folder):
    """One replica has no row of its own, and in each step of decoding one owner may get no token."""
    model, ids = mixture(experts=5), batch("mixtral", 1)["input_ids"]
    sharded = with_divided_experts(model, inside=False, tp=2, dp=2, microbatches=1).eval()
    search = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_near(*(torch.stack(each.generate(ids, **search).logits) for each in (sharded, model)))
