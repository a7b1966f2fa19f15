"""The list of overrides, in the order in which they apply."""

from __future__ import annotations

from dataclasses import dataclass

OLDEST_TORCH = (2, 2)
NEWEST_TESTED_TORCH = (2, 16)

FSDP = "torch.distributed.fsdp"
_FSDP1_UNIT = f"{FSDP}.FullyShardedDataParallel"
_FSDP2_STATE = f"{FSDP}._fully_shard._fsdp_state.FSDPState"


@dataclass(frozen=True)
class Override:
    name: str
    summary: str
    installer: str
    """``module:function`` within this package; the function takes a ``Patcher``."""
    trigger: str = FSDP
    """The override applies once this module has been imported."""
    needs: tuple[str, ...] = ()
    needs_one_of: tuple[str, ...] = ()
    """For an override that serves both APIs, and works for each whose own override does."""
    native_marker: str | None = None
    """A name that exists in torch only if it has the same fix from ``patches/``."""
    exists_if: str | None = None
    """A name that torch lacks if it is too old to have the feature at all."""


def _lightning(name: str, function: str, package: str) -> Override:
    return Override(
        name,
        f"{package}'s FSDPStrategy calls make_root on hand-wrapped models",
        f"integrations.lightning:{function}",
        trigger=f"{package}.strategies.fsdp",
        needs=("fsdp1_root",),
    )


OVERRIDES = (
    Override(
        "fsdp1_structure",
        "FSDP1 units know which unit encloses them",
        "fsdp1.structure:install",
    ),
    Override(
        "fsdp1_entry",
        "forward and backward may enter through any FSDP1 unit",
        "fsdp1.entry:install",
        needs=("fsdp1_structure",),
        native_marker=f"{FSDP}._runtime_utils._forward_entry",
    ),
    Override(
        "fsdp1_root",
        "the module tree, not the first touch, decides the FSDP1 root",
        "fsdp1.lazy_init:install",
        # A nested unit that cannot be an entry would train to wrong values.
        needs=("fsdp1_entry",),
        native_marker=f"{FSDP}._runtime_utils._enclosing_states",
    ),
    Override(
        "fsdp1_summon",
        "inference inside summon_full_params leaves the weights summoned",
        "fsdp1.summon:install",
        needs=("fsdp1_entry",),
    ),
    Override(
        "fsdp1_part_state",
        "a part's state dict includes the weights that an enclosing unit owns",
        "fsdp1.part_state:install",
        needs=("fsdp1_structure",),
    ),
    Override(
        "fsdp1_dcp",
        "torch.distributed.checkpoint's get and set functions take a part",
        "fsdp1.dcp:install",
        trigger="torch.distributed.checkpoint.state_dict",
        needs=("fsdp1_part_state",),
    ),
    Override(
        "fsdp1_optim_state",
        "sharded optimizer state loads for parameters outside every unit",
        "fsdp1.optim_state:install",
    ),
    Override(
        "fsdp2_structure",
        "FSDP2 units know which unit encloses them, and survive a failed forward",
        "fsdp2.structure:install",
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "fsdp2_entry",
        "forward and backward may enter through any FSDP2 unit, in any order",
        "fsdp2.entry:install",
        needs=("fsdp2_structure",),
        native_marker=f"{_FSDP2_STATE}._adopt",
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "forward_methods",
        "register_fsdp_forward_method works on FSDP1",
        "_forward_methods:install_registration",
        needs_one_of=("fsdp1_entry", "fsdp2_entry"),
        native_marker=f"{_FSDP1_UNIT}._register_forward_method",
    ),
    Override(
        "generate",
        "generate() is a forward method without being registered",
        "_forward_methods:install_generate",
        needs_one_of=("fsdp1_entry", "fsdp2_entry"),
    ),
    Override(
        "stale_weights",
        "optimizers take the shards, and a step drops gathered copies of them",
        "_stale_weights:install",
        needs_one_of=("fsdp1_structure", "fsdp2_structure"),
    ),
    _lightning("lightning.fabric", "install_fabric", "lightning.fabric"),
    _lightning("lightning.pytorch", "install_trainer", "lightning.pytorch"),
    _lightning("lightning_fabric", "install_standalone_fabric", "lightning_fabric"),
    _lightning("pytorch_lightning", "install_standalone_trainer", "pytorch_lightning"),
)
