"""Keeps the shards that stay on their devices equal to their owners."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fxshard.core import torch_private
from fxshard.runtime.copies import finish_uploads
from fxshard.runtime.params import changes
from fxshard.runtime.params.assembly import Assembly, start_assembling
from fxshard.runtime.params.encoded import EncodedParameter


class WorkingCopies:
    """The working copies whose owners are all in this process. None counts as filled at first."""

    def __init__(
        self, working: Mapping[int, Mapping[str, Tensor]], assemblies: Mapping[int, Mapping[str, Assembly]]
    ) -> None:
        self._copies: dict[str, list[tuple[Assembly, Tensor]]] = defaultdict(list)
        for rank, shards in working.items():
            for name, shard in shards.items():
                assembly = assemblies[rank].get(name)
                if assembly is not None and shard is not assembly.owners[0]:
                    self._copies[name].append((assembly, shard))
        # NumPy can write to the CPU's memory unseen, so ranks on the CPU copy their floats for every call.
        self._owners: dict[str, list[nn.Parameter]] = {}
        self._watched: set[str] = set()
        for name, copies in self._copies.items():
            owners = list(dict.fromkeys(owner for assembly, _ in copies for owner in assembly.owners))
            self._owners[name] = owners
            if isinstance(owners[0], EncodedParameter) or not any(shard.is_cpu for _, shard in copies):
                self._watched.add(name)
                for owner in owners:
                    changes.watch(owner)
        self._versions: dict[str, list[changes.Version]] = {}  # that the copies have
        self._counted_writes: dict[str, list[int]] = {}  # of those, the ones that autograd heeds

    def refresh(self) -> None:
        """Fill the copies whose owners may have changed."""
        outdated = [name for name in self._copies if not self._is_current(name)]
        if not outdated:
            return
        by_device: dict[torch.device, list[tuple[Assembly, Tensor]]] = defaultdict(list)
        for name in outdated:
            # Autograd may have saved a copy. It should refuse that just where it would refuse the owner.
            writes = [torch_private.writes_to(owner) for owner in self._owners[name]]
            is_counted, self._counted_writes[name] = writes != self._counted_writes.get(name), writes
            for assembly, shard in self._copies[name]:
                by_device[shard.device].append((assembly, shard if is_counted else shard.data))
        for device, shards in by_device.items():
            start_assembling(shards, device).wait()
        finish_uploads()
        self._versions |= {name: self._versions_now(name) for name in outdated if name in self._watched}

    def _is_current(self, name: str) -> bool:
        return name in self._versions and self._versions[name] == self._versions_now(name)

    def _versions_now(self, name: str) -> list[changes.Version]:
        return [changes.version_of(owner) for owner in self._owners[name]]
