"""What a split transformers model does otherwise than its original."""

import warnings
from typing import Any, NoReturn

import torch

from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.frontend.hf_private import LeavesStaticCachesToRanks
from fxshard.runtime.model import ShardedModel


class ShardedPreTrainedModel(LeavesStaticCachesToRanks, ShardedModel):
    """Comes before a subclass of `PreTrainedModel` in a proxy's bases."""

    @property
    def dtype(self) -> torch.dtype:
        return self._as_original.dtype

    @property
    def _as_original(self) -> Any:
        return self._original

    @property
    def hf_device_map(self) -> dict[str, str | torch.device]:
        """The device on which each of the model's layers takes its inputs, and those of this process's ranks.

        Trainer neither moves a model nor wraps it in DataParallel if this holds two unequal values, which the
        first entry makes so even where all ranks share one GPU. That has an index, since libraries take a
        plain "cpu" for a model that is offloaded.
        """
        engine, device = self._tree.engine, self.device
        if engine.is_generating:  # transformers' loop would add accelerate's hooks
            raise AttributeError("hf_device_map")
        lists = [
            (path, x) for path, x in self._original.named_modules() if isinstance(x, torch.nn.ModuleList)
        ]
        return {
            "": f"{device.type}:{device.index or 0}",
            **{f"{path}.{index}": device for path, layers in lists for index in range(len(layers))},
            **{f"rank{rank}": device for rank, device in engine.backend.devices.items()},
        }

    def get_submodule(self, target: str) -> torch.nn.Module:
        """Return a submodule by its path, or the input embeddings by the path that they have in BERT.

        PEFT's prompt learning tries that path, and otherwise goes by parameters' shapes, which slices lack.
        """
        if target == "embeddings.word_embeddings" and not hasattr(self, "embeddings"):
            return self.get_input_embeddings()
        return super().get_submodule(target)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Count the whole model's, also under torchrun."""
        engine, original = self._engine, self._original
        embeddings = [x.weight for x in original.modules() if isinstance(x, torch.nn.Embedding)]
        left_out = set(map(id, embeddings)) if exclude_embeddings else set()
        return sum(
            weight.numel()
            for weight in original.parameters()
            if id(weight) not in left_out
            and (not only_trainable or engine.store.requires_grad(engine.name_of(weight)))
        )

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        """Load as transformers does, which assigns new parameters where torch would copy into the old."""
        with self._tree.loading():
            return type(self._as_original).load_adapter(self, *args, **kwargs)

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since the plan keeps the ties, unless a module was put in that would need a new one."""
        weights = dict(self._original.named_parameters(remove_duplicate=False))
        for target, source in getattr(self._original, "all_tied_weights_keys", {}).items():
            pair = [weights[name] for name in (target, source) if name in weights]
            if len(pair) == 2 and pair[0] is not pair[1] and any(map(self._tree.was_added, pair)):
                raise FxshardError(
                    f"{target} can't be tied to another weight after compile(). Do that before."
                )

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        if self.plan.request.pins.recompute != "full":
            message = "The plan decides what is recomputed. For everything, compile with recompute='full'."
            warnings.warn(message, FxshardWarning, stacklevel=2)

    def enable_input_require_grads(self) -> None:
        """Do nothing, since recomputation here needs no input with a gradient."""

    def disable_input_require_grads(self) -> None:
        """Do nothing, as `enable_input_require_grads` does."""

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FxshardError("A split model can't be resized. Resize the original, and compile that.")
