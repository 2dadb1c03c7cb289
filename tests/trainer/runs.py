"""Training runs, each written once for the unsplit model with a stock trainer and for a split one.

A run takes a `Setup`, and returns numbers that must not depend on it.
"""

import dataclasses
import warnings
from pathlib import Path
from unittest import mock

import datasets
import peft
import safetensors.torch
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import fxshard
from tests.models import VOCAB, batch, build, split
from tests.quantised import rounded

QUIET = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
SGD = QUIET | {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "save_strategy": "no"}
# With a large eps, Adam does not blow up the rounding in a gradient that is nearly zero.
ADAM = QUIET | {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1, "warmup_steps": 1}
COMPARED = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_score", "reward")


@dataclasses.dataclass
class Setup:
    """Without a layout, the model is not split. `unsplit` is the folder of the same run on such a model."""

    folder: Path
    layout: dict | None = None
    unsplit: Path | None = None
    is_stock: bool = False

    def model(self, module, **changes):
        return (
            module if self.layout is None else split(module, mode="train", batch=4, **self.layout | changes)
        )

    def trainer(self, cls):
        return cls if self.layout is None or self.is_stock else fxshard.trainer_class(cls)


def rows(kind="llama", count=12):
    inputs = batch(kind, count, 14, labels=True)
    return [{key: x[row] for key, x in inputs.items()} for row in range(count)]


def small(kind="llama", **changes):
    return build(kind, **{"num_hidden_layers": 2 if kind == "llama" else 1} | changes)


def logged(trainer):
    return [{key: entry[key] for key in COMPARED if key in entry} for entry in trainer.state.log_history]


def saved(folder):
    return {
        f"{file.relative_to(folder)}:{key}": tensor
        for file in sorted(Path(folder).rglob("*.safetensors"))
        for key, tensor in safetensors.torch.load_file(file).items()
    }


def lora(**options):
    return peft.LoraConfig(
        r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM", init_lora_weights=False, **options
    )


class StopsOnTheFirstRank(transformers.TrainerCallback):
    def on_log(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            torch.rand(1)  # which the other ranks do not draw
            control.should_training_stop = state.global_step == 4


def masking(features):
    """Draws from the generator, as the collator for masked language models does."""
    inputs = transformers.default_data_collator(features)
    inputs["labels"][torch.rand(inputs["labels"].shape) < 0.2] = -100
    return inputs


def whole_course(setup):
    """Accumulation with a short last step, clipping, evaluation, rotation, stopping and the best model."""
    scores = iter([3.0, 5.0, 4.0, 1.0, 0.0])
    args = transformers.TrainingArguments(
        setup.folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        save_steps=1,
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="score",
        **ADAM,
    )
    trainer = setup.trainer(transformers.Trainer)(
        setup.model(small(tie_word_embeddings=True)),
        args,
        data_collator=masking,
        train_dataset=rows(),
        eval_dataset=rows(count=5),
        compute_metrics=lambda _: {"score": next(scores) if args.should_save else 0.0},
        callbacks=[StopsOnTheFirstRank()],
    )
    trainer.train()
    trainer.save_model(setup.folder / "best")
    assert sorted(path.name for path in setup.folder.iterdir()) == ["best", "checkpoint-2", "checkpoint-4"]
    optimizer = torch.load(setup.folder / "checkpoint-4/optimizer.pt")["state"]
    reopened = transformers.AutoModelForCausalLM.from_pretrained(setup.folder / "best").state_dict()
    return logged(trainer), trainer.predict(rows(count=5)).predictions, optimizer, reopened


def resuming(setup):
    """From the unsplit run's checkpoint, in several files, and then under another layout from its own."""

    def train(folder, checkpoint=None, **changes):
        args = transformers.TrainingArguments(
            setup.folder / folder, per_device_train_batch_size=4, max_steps=4, save_steps=1, **ADAM
        )
        model = setup.model(small("mixtral"), **changes)  # whose checkpoints have other keys than its weights
        trainer = setup.trainer(transformers.Trainer)(model, args, train_dataset=rows("mixtral"))
        trainer.train(checkpoint and str(checkpoint))
        return logged(trainer)[:4], saved(setup.folder / folder / "checkpoint-4")

    if setup.layout is None:
        result = train("first")
        start = setup.folder / "first/checkpoint-1"
        model = transformers.AutoModelForCausalLM.from_pretrained(start)
        model.save_pretrained(start, max_shard_size="100KB")
        (start / "model.safetensors").unlink(missing_ok=True)
        return result, result
    first = train("first", setup.unsplit / "first/checkpoint-1")
    return first, train("second", setup.folder / "first/checkpoint-2", tp=1, pp=1, dp=2, zero=3)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def on_the_schedule(setup):
    """A made-to-order model with adapters added late, a loss that is a mean, and a worker that draws."""

    def make_model():
        model = setup.model(small())
        model.accepts_loss_kwargs = False
        torch.manual_seed(0)
        return peft.get_peft_model(model, lora())

    settings = SGD | {"gradient_accumulation_steps": 2, "dataloader_num_workers": 1, "max_grad_norm": 0}
    args = transformers.TrainingArguments(setup.folder, per_device_train_batch_size=3, **settings)
    trainer = setup.trainer(transformers.Trainer)(
        None, args, masking, train_dataset=Stream(rows()), model_init=make_model
    )
    step = fxshard.ShardedModel.train_step
    with mock.patch.object(fxshard.ShardedModel, "train_step", autospec=True, side_effect=step) as spy:
        trainer.train()
    assert spy.call_count == (0 if setup.layout is None else 4)
    trainer.save_model()
    return logged(trainer), saved(setup.folder)


class WithHead(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(VOCAB, 2)

    def forward(self, input_ids, labels):
        return {"logits": self.head(self.backbone(input_ids=input_ids).logits[:, 0])}


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return nn.functional.cross_entropy(model(**inputs)["logits"], inputs["input_ids"][:, 1] % 2)


def own_head_and_loss(setup):
    """A user's trainer and a user's module around the split one, resumed halfway."""
    for checkpoint in (None, str(setup.folder / "checkpoint-1")):
        backbone = setup.model(small())
        torch.manual_seed(0 if transformers.TrainingArguments(use_cpu=True).should_save else 1)
        model = WithHead(backbone)
        args = transformers.TrainingArguments(
            setup.folder, per_device_train_batch_size=4, max_steps=3, save_steps=1, **ADAM
        )
        trainer = setup.trainer(OwnLoss)(model, args, train_dataset=rows())
        trainer.train(checkpoint)
    return logged(trainer)[:3], saved(setup.folder / "checkpoint-3")


def seq2seq(setup):
    args = transformers.Seq2SeqTrainingArguments(
        setup.folder,
        per_device_train_batch_size=4,
        predict_with_generate=True,
        label_smoothing_factor=0.1,
        **SGD,
    )
    data = [row | {"decoder_input_ids": row["input_ids"]} for row in rows("t5", 4)]
    model = setup.model(build("t5", num_layers=1))
    trainer = setup.trainer(transformers.Seq2SeqTrainer)(model, args, train_dataset=data)
    trainer.train()
    return logged(trainer), trainer.predict(data, max_length=4).predictions


def tokenizer():
    words = ["[pad]", "[start]", "[end]", *map(str, range(3, VOCAB))]
    by_word = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[pad]"))
    by_word.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_word, pad_token="[pad]", eos_token="[end]", padding_side="left"
    )


def texts(*columns):
    def text(row, column):
        return (
            "".join(f" {3 + (11 * row + 29 * column + 5 * place) % 90}" for place in range(2 + row % 3)) + " "
        )

    return datasets.Dataset.from_list(
        [{name: text(row, column) for column, name in enumerate(columns)} for row in range(8)]
    )


def trl_trainer(setup, kind, model, data, settings, **others):
    args = getattr(trl, f"{kind}Config")(
        str(setup.folder), **SGD | {"per_device_train_batch_size": 4, "bf16": False} | settings
    )
    cls = setup.trainer(getattr(trl, f"{kind}Trainer"))
    return cls(model, args=args, train_dataset=data, processing_class=tokenizer(), **others)


def sft_with_peft_config(setup):
    """TRL wraps the split model. Padding-free, and resumed halfway."""
    settings = ADAM | {"optim": "adamw_torch", "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    settings |= {"padding_free": True, "max_length": None}
    for checkpoint in (None, str(setup.folder / "checkpoint-2")):
        config = lora(modules_to_save=["norm"])
        data = texts("prompt", "completion")
        trainer = trl_trainer(setup, "SFT", setup.model(small()), data, settings, peft_config=config)
        trainer.train(checkpoint)
    return logged(trainer)[:3], saved(setup.folder / "checkpoint-3")


def sft_with_qlora(setup):
    """The unsplit model has the rounded weights as floats. The run is resumed halfway."""
    settings = ADAM | {"optim": "adamw_torch", "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    for checkpoint in (None, str(setup.folder / "checkpoint-1")):
        base = small(num_hidden_layers=1)
        adapted = peft.get_peft_model(base if setup.layout else rounded(base), lora())
        model = setup.model(adapted, quantize="nf4", loop="backward")
        trainer = trl_trainer(setup, "SFT", model, texts("prompt", "completion"), settings)
        trainer.train(checkpoint)
    return logged(trainer)[:2], saved(setup.folder / "checkpoint-2")


def _for_dpo_or_grpo(setup, has_adapters):
    if has_adapters:
        return setup.model(peft.get_peft_model(small(), lora()))
    if setup.layout is not None and not setup.is_stock:  # so there is no name to load a reference by
        return setup.model(small())
    small().save_pretrained(setup.folder / "base")
    return setup.model(transformers.AutoModelForCausalLM.from_pretrained(setup.folder / "base"))


def _dpo(setup, has_adapters, **settings):
    model = _for_dpo_or_grpo(setup, has_adapters)
    trainer = trl_trainer(setup, "DPO", model, texts("prompt", "chosen", "rejected"), settings)
    assert (trainer.ref_model is None) == (has_adapters or bool(settings))
    trainer.train()
    return logged(trainer)


def dpo(setup):
    return _dpo(setup, has_adapters=False)


def dpo_with_adapters(setup):
    return _dpo(setup, has_adapters=True)


def dpo_with_a_precomputed_reference(setup):
    return _dpo(setup, has_adapters=False, precompute_ref_log_probs=True)


def _grpo(setup, has_adapters):
    def judge(completion_ids, trainer_state, **kwargs):
        return [float(sum(ids) % 5 * trainer_state.is_world_process_zero) for ids in completion_ids]

    settings = {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
    model = _for_dpo_or_grpo(setup, has_adapters)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The ranks share one batch")
        trainer = trl_trainer(setup, "GRPO", model, texts("prompt"), settings, reward_funcs=judge)
    assert (trainer.ref_model is None) == has_adapters
    trainer.train()
    return logged(trainer)


def grpo(setup):
    return _grpo(setup, has_adapters=False)


def grpo_with_adapters(setup):
    return _grpo(setup, has_adapters=True)


def assert_same_results(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=2e-3, atol=1e-4)
