"""`save_pretrained` across the ranks: all send their shards, the first writes, and all hear how it went."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from fxshard.core.errors import FxshardError
from fxshard.core.textfile import as_path
from fxshard.frontend.hf_private import has_adapter
from fxshard.frontend.load.save_format import AdapterWriter
from fxshard.runtime.checkpoint.atomic import cannot_save, on_every_rank
from fxshard.runtime.checkpoint.given_state import GivenState, by_first_name
from fxshard.runtime.checkpoint.pretrained import write_adapter, write_pretrained
from fxshard.runtime.checkpoint.save_options import SaveOptions, save_options
from fxshard.runtime.params.state_dict import ModuleTensors
from fxshard.runtime.torchrun.agreement import SAME_CALLS, agree_on

T = TypeVar("T")


def save_pretrained(
    tensors: ModuleTensors,
    folder: str | os.PathLike[str],
    max_shard_size: int | str,
    arguments: Mapping[str, Any],
) -> None:
    """Write a module as transformers or PEFT would. Under torchrun every rank calls this."""
    root, options = as_path(folder, "folder"), save_options(tensors.module, max_shard_size, arguments)
    world = tensors.engine.backend.world
    agree_on(world, "the call", "save_pretrained()", SAME_CALLS)
    is_main, has_state = zip(*world.from_all((bool(options.is_main_process), options.state_dict is not None)))
    if not any(is_main):
        return
    if not is_main[0]:
        raise FxshardError("save_pretrained() writes on rank 0, so is_main_process must be true there.")
    if any(has_state) and not has_state[0]:
        raise FxshardError("save_pretrained() was given a state_dict on some ranks, but none on rank 0.")
    save = _Save(tensors, root, options)
    if has_state[0]:
        save.take_given_state()
    if has_adapter(tensors.module):
        save.write_adapter()
    else:
        save.write_model()


class _Save:
    """One call, on one rank."""

    def __init__(self, tensors: ModuleTensors, root: Path, options: SaveOptions) -> None:
        self.tensors, self.root, self.options = tensors, root, options
        self.world = tensors.engine.backend.world
        self.given: GivenState | None = None
        state = tensors.module.state_dict()
        self.names = [name for name in tensors.names if name in state]  # of what is to be saved

    def take_given_state(self) -> None:
        own: dict[str, Tensor] = {}
        self._on_every_rank(lambda: own.update(by_first_name(self.tensors, self.options.state_dict or {})))
        self.given = GivenState(self.tensors, own)
        self.names = self.given.names
        if not self.names:
            raise FxshardError("The state_dict that save_pretrained() was given is empty.")

    def write_model(self) -> None:
        wholes = self._wholes(self.names)

        def write() -> None:
            try:
                if not self.world.rank:
                    write_pretrained(self.root, self.tensors.module, wholes, self.options, self.names)
            finally:
                if self.world.size > 1:
                    for _ in wholes:  # the other ranks send all theirs, whatever became of the writing
                        pass

        self._on_every_rank(write)

    def write_adapter(self) -> None:
        """Put together only what PEFT will read. The first rank says what that is."""
        options, is_first = self.options, not self.world.rank
        writer: AdapterWriter

        def ask() -> list[str]:
            nonlocal writer
            writer = AdapterWriter(
                self.tensors.module, options.selected_adapters, options.save_embedding_layers
            )
            return writer.names_read(self.names)

        names = self._on_every_rank(lambda: ask() if is_first else [])[0]
        wholes = dict(self._wholes(names))
        self._on_every_rank(
            lambda: write_adapter(self.root, writer, wholes, options, self.names) if is_first else None
        )

    def _wholes(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors on the first rank: the user's where they were given, and else the model's."""
        for name in names:
            if self.given is not None and name in self.given.names and name not in self.given.as_bytes:
                yield from self.given.wholes([name])
            else:
                yield from self.tensors.wholes([name], everywhere=False)

    def _on_every_rank(self, step: Callable[[], T]) -> list[T]:
        return on_every_rank(self.world.control, step, lambda error: cannot_save(self.root, error))
