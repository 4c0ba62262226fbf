"""One world of ranks in two views: (stage, replicate, shard) for most weights, and one with an axis for experts.

Later axes join nearer ranks, so tokens cross the fastest links and only streams cross between stages.
"""

import functools
import math
from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mhc import private
from mhc.errors import UsageError

STAGE, REPLICATE, SHARD, EXPERT = "stage", "replicate", "shard", "expert"


@dataclass(frozen=True)
class Meshes:
    """The ranks that train one model, or one stage of it, on different data.

    dense: FSDP's mesh, (replicate, shard) or (shard).
    experts: (expert), (replicate, expert) or (replicate, shard, expert); None if experts are weights like any other.
    stages: the ranks that hold the other stages for the same data.
    """

    dense: DeviceMesh
    experts: DeviceMesh | None
    stages: dist.ProcessGroup | None = None

    @functools.cached_property
    def group(self) -> dist.ProcessGroup:
        """All ranks of `dense`."""
        if self.dense.size() == dist.get_world_size():
            return dist.group.WORLD  # type: ignore[return-value]
        if self.dense.size() in self.dense.shape:
            return self.dense.get_group(self.dense.shape.index(self.dense.size()))
        return private.flattened_group(self.dense)


def expert_shards(shards: int, experts: int) -> int:
    """Over how many ranks FSDP splits each rank's experts, so that they too are spread over `shards` ranks."""
    return shards // math.gcd(shards, experts)


def world_meshes(device_type: str, stages: int, shards: int, experts: int) -> Meshes:
    """This rank's meshes when all ranks are laid out with these degrees. Every rank calls this."""
    return _world_meshes(dist.group.WORLD, device_type, stages, shards, experts)


@functools.cache  # Process groups are never freed, and a sweep lays out many models.
def _world_meshes(world: dist.ProcessGroup, device_type: str, stages: int, shards: int, experts: int) -> Meshes:
    def view(**inner: int) -> tuple[DeviceMesh, DeviceMesh]:
        sizes = {REPLICATE: world.size() // stages // math.prod(inner.values()), **inner}
        every = ({STAGE: stages} if stages > 1 else {}) | sizes
        mesh = init_device_mesh(device_type, tuple(every.values()), mesh_dim_names=tuple(every))
        return mesh, mesh[tuple(sizes)]

    whole, dense = view(shard=shards)
    if experts in (1, shards):
        sparse = None if experts == 1 else dense
    elif (split := expert_shards(shards, experts)) > 1:
        sparse = view(shard=split, expert=experts)[1]
    else:
        sparse = view(expert=experts)[1]
    return Meshes(dense, sparse, whole.get_group(STAGE) if stages > 1 else None)


def given_meshes(mesh: DeviceMesh | None, experts: int, expert_mesh: DeviceMesh | None) -> Meshes:
    """The `Meshes` for a user's own."""
    if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2:
        raise UsageError("mesh must be a DeviceMesh of (replicate, shard) or (shard): slice yours, as mesh['a', 'b']")
    if expert_mesh is None:
        if experts not in (1, mesh.shape[-1]):
            raise UsageError(
                f"experts={experts} is not the size of mesh's last axis, {mesh.shape[-1]}: "
                "give expert_mesh too, with the experts on its last axis"
            )
        return Meshes(mesh, mesh if experts > 1 else None)
    if expert_mesh.ndim > 3 or sorted(expert_mesh.mesh.flatten().tolist()) != sorted(mesh.mesh.flatten().tolist()):
        raise UsageError("expert_mesh must arrange the ranks of mesh as ([replicate, [shard,]] expert)")
    if expert_mesh.ndim == 3 and not expert_mesh.mesh_dim_names:
        raise UsageError("an expert_mesh of three axes needs mesh_dim_names, by which FSDP slices it")
    if experts not in (1, expert_mesh.shape[-1]):
        raise UsageError(
            f"experts={experts}, but expert_mesh's last axis has {expert_mesh.shape[-1]} ranks: leave it out"
        )
    return Meshes(mesh, expert_mesh if expert_mesh.shape[-1] > 1 else None)
