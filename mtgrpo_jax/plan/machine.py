"""The machine that a plan is for, and the meshes that its devices can form."""

import contextlib
import os
from dataclasses import dataclass, replace
from typing import Any

import jax

from mtgrpo_jax.config import Config
from mtgrpo_jax.distributed.coordination import gather
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.sharding import Layout, make_layout
from mtgrpo_jax.plan.trainer import GIB
from mtgrpo_jax.sampling.vllm.gpus import JAX_DEFAULT, USABLE, Division, SidecarGpus, division, jax_fraction
from mtgrpo_jax.sampling.vllm.hardware import visible_gpus
from mtgrpo_jax.system.memory import total_bytes

_CARD_GIB = {"a100-40": 39.4, "a100-80": 79.1, "h100-80": 79.1, "h200-141": 139.7}  # as CUDA reports them
PINNED_VARIABLE, _PINNED_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64  # XLA's limit on what one GPU offloads
_HOST_SHARE = 0.75  # of a host's memory may hold what its GPUs offload; tools, vLLM and checkpoints need the rest


@dataclass(frozen=True)
class Machine:
    kind: str
    card_bytes: int  # 0 for a CPU, whose memory JAX does not limit
    devices: int  # on each host, vLLM's included
    hosts: int
    sidecar: bool  # whether vLLM takes some of these devices
    jax_share: float | None  # if the user has chosen one
    idle: int | None = None  # of the trainer's devices on each host, left out of its mesh; None until a plan chooses
    surplus: int = 0  # bytes that JAX has here beyond the host with the least, which all hosts plan for
    host_bytes: int = 0  # a host's memory, or its container's; 0 if it is not known
    pinned_bytes: int = _PINNED_GIB * GIB

    def divide(self, config: Config) -> Division:
        """The trainers are those of all hosts, without the idle ones."""
        host = Division(self.devices, self.jax_share or JAX_DEFAULT, 0.0, shared=False)
        if self.sidecar:
            host = division(config.vllm, self.devices, self.jax_share)
        return host._replace(trainers=(host.trainers - (self.idle or 0)) * self.hosts)

    def jax_limit(self, config: Config) -> int:
        return int(self.card_bytes * self.divide(config).jax_share) - self.surplus

    def host_limit(self, config: Config) -> int:
        """Returns the bytes that each training device may keep in its host's memory."""
        if not self.host_bytes:
            return self.pinned_bytes
        return min(self.pinned_bytes, int(_HOST_SHARE * self.host_bytes * self.hosts / self.divide(config).trainers))

    def layout(self, config: Config, architecture: Architecture) -> Layout:
        """For shapes only: one device that is at hand stands for all the trainer's."""
        mesh = make_layout(config.mesh, architecture, jax.local_devices()[:1] * self.divide(config).trainers).mesh
        return _GpuLayout(mesh) if self.card_bytes else Layout(mesh)

    def arrangements(self, config: Config, architecture: Architecture) -> list["Machine"]:
        """First with no idle device, and then with each further count that splits the weights over more devices.

        Seven does not divide a width of 4,096, so each of seven GPUs holds a full copy. With one GPU idle there are
        three copies on two GPUs each, and with three idle there is one copy on four.
        """
        whole = replace(self, idle=self.idle or 0)
        by_fsdp = {whole.layout(config, architecture).mesh.shape["fsdp"]: whole}
        if self.card_bytes and self.idle is None:
            for idle in range(1, whole.divide(config).trainers // self.hosts):
                fewer = replace(self, idle=idle)
                with contextlib.suppress(UserError):  # the axes that the user has set need another count
                    if (fsdp := fewer.layout(config, architecture).mesh.shape["fsdp"]) > max(by_fsdp):
                        by_fsdp[fsdp] = fewer
        return list(by_fsdp.values())

    def mesh_devices(self) -> list[Any]:
        """The real devices of a run's mesh: all that JAX has, but for each host's last `idle`."""
        hosts = [jax.local_devices(host) for host in range(jax.process_count())]
        idle = {device for devices in hosts for device in devices[len(devices) - (self.idle or 0) :]}
        return [device for device in jax.devices() if device not in idle]


class _GpuLayout(Layout):
    on_gpu = True


def named_machine(config: Config) -> Machine:
    plan = config.plan
    sidecar = config.uses_vllm and not config.vllm.urls
    machine = Machine(plan.gpu, int(_CARD_GIB[plan.gpu] * GIB), plan.gpus, plan.hosts, sidecar, jax_fraction()[1])
    return replace(machine, pinned_bytes=_pinned_bytes())


def _pinned_bytes() -> int:
    gib = os.environ.get(PINNED_VARIABLE, str(_PINNED_GIB))
    if not (gib.isdecimal() and int(gib)):
        raise UserError(f"{PINNED_VARIABLE} must be a whole number of GiB above 0, and not {gib!r}.")
    return int(gib) * GIB


def named_gpus(config: Config) -> SidecarGpus | None:
    """Stand-ins for the GPUs that vLLM would take of the named machine."""
    if not config.uses_vllm:
        return None
    count = 0 if config.vllm.urls else config.vllm.replicas * config.vllm.tensor_parallel
    return SidecarGpus(tuple(map(str, range(count))))


def found_machine(sidecar: SidecarGpus | None) -> Machine:
    """This run's, once its GPUs have been divided and JAX has started."""
    device, share = jax.local_devices()[0], jax_fraction()[1]
    card_bytes = int((device.memory_stats() or {}).get("bytes_limit", 0) / (share or JAX_DEFAULT))
    machine = Machine(
        kind=device.device_kind,
        card_bytes=card_bytes,
        devices=jax.local_device_count(),
        hosts=jax.process_count(),
        sidecar=False,
        jax_share=share,
        host_bytes=total_bytes(),
        pinned_bytes=_pinned_bytes(),
    )
    if not (sidecar and sidecar.names):
        return machine
    chosen = None if share == round(USABLE - sidecar.memory_share, 4) else share  # else dividing has set it
    return replace(machine, devices=len(visible_gpus()), sidecar=True, jax_share=chosen)


def agreed_machine(machine: Machine, config: Config) -> Machine:
    """Gives all hosts the same limits, so that their plans choose the same. They must call it together."""
    limit = machine.jax_limit(config)
    limits, host_bytes, pinned_bytes = zip(*gather([limit, machine.host_bytes, machine.pinned_bytes]), strict=True)
    return replace(machine, surplus=limit - min(limits), host_bytes=min(host_bytes), pinned_bytes=min(pinned_bytes))
