"""Images and sounds beside text: the task, the example inputs, and what a plan budgets."""

import json

import pytest
import transformers

import fxshard
from benchmarks.zoo.small_models import small_config, small_model
from fxshard import FxshardError, FxshardWarning, api
from fxshard.emit import emit
from fxshard.frontend.example_inputs import IGNORED, example_inputs
from fxshard.frontend.load.open_model import open_model
from fxshard.frontend.workload import resolve
from fxshard.verify import verify
from fxshard.visualize.commands import options_of


def opened(model, task=None):
    return open_model(model, task=task, dtype=None, trust_remote_code=False, weights=False)


def settled(config, **options):
    return resolve(opened(config), api.parse_options(gpus=1, gpu="a100-80gb", **options), None)


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [("qwen2_vl", "image"), ("llava_next", "image"), ("idefics3", "image"), ("qwen2_audio", "audio")],
)
def test_example_rows_give_a_loss_that_depends_on_their_last_image(model_type, kind):
    model = small_model(model_type)
    source = opened(model)
    assert source.task == opened(small_config(model_type)).task == f"{kind}-text-to-text"
    inputs = example_inputs(source, batch=3, seq=40, labels=True, images=2)
    is_placed = inputs["input_ids"] == getattr(model.config, f"{kind}_token_id")
    assert is_placed.any(1).all() and (inputs["labels"][is_placed] == IGNORED).all()
    media = inputs["pixel_values" if kind == "image" else "input_features"].requires_grad_()
    model(**inputs).loss.backward()
    assert media.grad[-1].any()


def test_what_is_left_open_gives_way_to_what_is_given():
    config = small_config("qwen2_vl")  # a token for each square of 16 pixels
    config.text_config.max_position_embeddings = 4096
    config.vision_config.image_size = None

    def sizes(**options):
        workload = settled(config, **options).workload
        return workload.images, workload.image_size, workload.seq

    assert sizes() == (1, 448, 1024)  # 784 tokens
    assert sizes(images=5, image_size=160) == (5, 160, 1024)
    assert sizes(seq=32) == (1, 80, 32)
    assert sizes(seq=4) == (0, None, 4)
    with pytest.raises(FxshardError, match=r"images=2 of 100 tokens each.*seq is 128"):
        sizes(images=2, image_size=160, seq=128)
    with pytest.raises(FxshardError, match="takes no images for the task causal-lm"):
        settled(small_config("llama"), images=1)
    with pytest.warns(FxshardWarning, match="takes only images of 32 pixels"):
        settled(small_config("llava"), image_size=64)


def test_a_saved_processor_comes_before_the_config(tmp_path):
    config = small_config("qwen2_audio")
    config.save_pretrained(tmp_path)
    audio = config.audio_config  # its tower takes 32 frames, and the processor pads a sound to that
    transformers.WhisperFeatureExtractor(audio.num_mel_bins, hop_length=500, chunk_length=1).save_pretrained(
        tmp_path
    )
    inputs = example_inputs(opened(tmp_path), batch=2, seq=40, labels=False)
    assert 0 < inputs["feature_attention_mask"][0].sum() < 2 * audio.max_source_positions
    assert small_model("qwen2_audio")(**inputs).logits.isfinite().all()


def test_a_tower_is_budgeted_by_its_images():
    options = {"gpus": 1, "mode": "train", "recompute": "none", "microbatches": 2, "seq": 64}
    plans = [fxshard.plan(small_config("llava"), images=images, **options) for images in (0, 1, 3)]
    none, one, three = (plan.ranks[0].memory.activations for plan in plans)
    assert one > none and three - none == pytest.approx(3 * (one - none), rel=0.1)
    assert options_of(plans[2])["images"] == 3 and "image_size" not in options_of(plans[2])
    assert fxshard.Plan.from_dict(plans[2].to_dict()) == plans[2]


def test_a_tower_that_is_not_budgeted_is_split_by_its_heads():
    weights = fxshard.plan(small_config("llava"), gpus=4, tp=2, pp=2, images=0, seq=16).weights
    layer = "model.vision_tower.encoder.layers.0.self_attn"
    query, output = weights[f"{layer}.q_proj.weight"], weights[f"{layer}.out_proj.weight"]
    assert (query.dim, output.dim) == (0, 1) and query.stages == output.stages == (0,)


def test_what_opened_such_a_model_for_text_still_does(tmp_path):
    assert opened(small_model("llava"), "base").task == "base"
    assert opened(small_config("gemma3"), "causal-lm").task == "causal-lm"
    # A plan of the first release, which found no head in a config that names no class.
    config = small_config("llava")
    document = fxshard.plan(config, gpus=1, task="base", seq=8).to_dict()
    document["request"]["assumed"].append("task")
    saved = fxshard.Plan.from_dict(json.loads(json.dumps(document)))
    assert api.open_source(config, saved.request, weights=False).task == "base"
    emit(small_model("llava"), None, tmp_path, gpus=1, seq=32)
    assert "pixel_values" not in (tmp_path / "checks.py").read_text()


def test_verify_tries_an_image_and_says_so():
    verdict = verify(small_model("llava"), gpus=2, tp=2, mode="train")
    assert verdict.ok and verdict.inputs == "text and 1 image in each row"
    assert any("hidden_state" in check.name for check in verdict.checks)  # the tower's


def test_a_sound_is_shortened_to_whole_windows():
    workload = settled(small_config("qwen3_asr"), seq=40).workload  # 13 tokens for each window of 100 frames
    assert (workload.sounds, workload.sound_frames) == (1, 200)


def test_a_model_that_only_holds_others_is_refused_with_their_names():
    with pytest.raises(FxshardError, match=r"no forward pass.*`model\.thinker`"):
        opened(small_model("qwen2_5_omni"))
