"""The patch set on one screen: each override, in the order in which they apply."""

from __future__ import annotations

from dataclasses import dataclass

from .settings import CHECK_RANKS

OLDEST_TORCH = (2, 2)
NEWEST_TESTED_TORCH = (2, 16)

FSDP = "torch.distributed.fsdp"
_FSDP1_UNIT = f"{FSDP}.FullyShardedDataParallel"
_FSDP2_STATE = f"{FSDP}._fully_shard._fsdp_state.FSDPState"
_PYTORCH = "https://github.com/pytorch/pytorch/issues"


@dataclass(frozen=True)
class Override:
    name: str
    symptom: str
    """What a user sees on stock torch."""
    installer: str
    """``module:function`` within this package; the function takes a ``Patcher``."""
    wraps: str
    """The torch symbols that it replaces; † marks those that only some releases have."""
    remove_when: str
    """What must change upstream for the override to become needless."""
    upstream: str = ""
    trigger: str = FSDP
    """The override applies once this module has been imported."""
    needs: tuple[str, ...] = ()
    """The overrides that must be working. An entry "a or b" is met by either."""
    native_marker: str | None = None
    """A name that exists in torch only if it has this whole fix, from release 0.1's patches.

    Today's patches are smaller than the overrides, which therefore stay active on top of them.
    """
    exists_if: str | None = None
    """A name that torch lacks if it is too old to have the feature at all."""
    only_with: str | None = None
    """An environment variable that must be switched on."""
    retired: str | None = None
    """Why it no longer exists. Programs may still ask for it by name."""


def _lightning(name: str, installer: str, wraps: str) -> Override:
    """A name that ends in ``.mp`` is for ModelParallelStrategy, the others for FSDPStrategy."""
    package, is_fsdp2 = name.removesuffix(".mp"), name.endswith(".mp")
    return Override(
        name,
        "parameters outside the units of a hand-wrapped model drift apart between ranks",
        f"integrations.lightning:{installer}",
        wraps,
        remove_when="Lightning gives hand-wrapped models a root",
        trigger=f"{package}.strategies.{'model_parallel' if is_fsdp2 else 'fsdp'}",
        needs=("fsdp2_entry" if is_fsdp2 else "fsdp1_root",),
        exists_if=f"{FSDP}.fully_shard" if is_fsdp2 else None,
    )


_FABRIC = (
    "FSDPStrategy.setup_module FSDPStrategy.clip_gradients_norm "
    "_FSDPBackwardSyncControl.no_backward_sync"
)
_TRAINER = "FSDPStrategy._setup_model FSDPPrecision.clip_grad_by_norm"
_PARALLEL_FABRIC = (
    "ModelParallelStrategy.setup_module _ParallelBackwardSyncControl.no_backward_sync"
)
_PARALLEL_TRAINER = "ModelParallelStrategy.setup"

OVERRIDES = (
    Override(
        "fsdp1_structure",
        "an FSDP1 unit does not know which unit encloses it",
        "fsdp1.structure:install",
        wraps="FullyShardedDataParallel.__init__ FullyShardedDataParallel._apply "
        "FlatParamHandle.__init__ _unshard_param_utils._unshard_fsdp_state_params "
        "_runtime_utils._unshard",
        remove_when="no override needs it",
    ),
    Override(
        "fsdp1_entry",
        "training through an inner FSDP1 unit gives wrong gradients, silently",
        "fsdp1.forward:install",
        wraps="FullyShardedDataParallel.forward _runtime_utils._post_forward_reshard "
        "_runtime_utils._pre_backward_hook _runtime_utils._share_state_and_init_handle_attrs "
        "_runtime_utils._pre_forward _runtime_utils._register_pre_backward_hooks "
        "_runtime_utils.register_multi_grad_hook",
        remove_when="torch ends a backward that entered below the root",
        needs=("fsdp1_structure",),
        native_marker=f"{FSDP}._runtime_utils._forward_entry",
    ),
    Override(
        "fsdp1_root",
        '"Non-root FSDP instance\'s `_is_root` should not have been set yet"',
        "fsdp1.root:install",
        wraps="_runtime_utils._lazy_init "
        "FlatParamHandle.init_flat_param_attributes FullyShardedDataParallel.no_sync "
        "FullyShardedDataParallel.clip_grad_norm_ FullyShardedDataParallel.register_comm_hook "
        "FullyShardedDataParallel.check_is_root FullyShardedDataParallel.fsdp_modules "
        "_runtime_utils._parent_state† _runtime_utils._demote_saved_roots† "
        "_runtime_utils._check_forward_without_root† "
        "_unshard_param_utils._get_fsdp_root_states_with_modules†",
        remove_when="FSDP1 is gone",
        upstream=f"{_PYTORCH}/113496",
        needs=("fsdp1_entry",),  # a nested unit that cannot be an entry unit would train wrongly
        native_marker=f"{FSDP}._runtime_utils._enclosing_states",
    ),
    Override(
        "fsdp1_summon",
        "inference inside summon_full_params scrambles the weights",
        "fsdp1.summon:install",
        wraps="FullyShardedDataParallel.forward†",
        remove_when="torch's forward leaves a summoned unit summoned",
        needs=("fsdp1_entry",),
    ),
    Override(
        "fsdp1_part_state",
        "a part's state dict lacks the weights that an enclosing unit owns, or holds shards",
        "fsdp1.part_state:install",
        wraps="Module.state_dict Module.load_state_dict Module.apply",
        remove_when="FSDP1 is gone",
        needs=("fsdp1_structure",),
    ),
    Override(
        "fsdp1_dcp",
        "torch.distributed.checkpoint's get and set functions fail on a part",
        "fsdp1.dcp:install",
        wraps="state_dict._load_model_state_dict state_dict._verify_state_dict†",
        remove_when="fsdp1_part_state is removed",
        trigger="torch.distributed.checkpoint.state_dict",
        needs=("fsdp1_part_state",),
    ),
    Override(
        "fsdp1_optim_state",
        "a step fails after loading sharded optimizer state for parameters outside every unit",
        "fsdp1.optim_state:install",
        wraps="_optim_utils._flatten_optim_state_dict",
        remove_when="torch gathers that state itself",
    ),
    Override(
        "fsdp1_assignment",
        "`p.data = new` on a flat parameter is silently undone by the next forward",
        "fsdp1.assignment:install",
        wraps="FlatParamHandle.pre_unshard FlatParamHandle._writeback_tensor",
        remove_when="FSDP1 is gone",
    ),
    Override(
        "fsdp2_structure",
        "after a forward or backward that raised, FSDP2 trains to wrong values",
        "fsdp2.structure:install",
        wraps="FSDPState.init _fsdp_init._get_managed_states FSDPParamGroup.__init__ "
        "FSDPParam.reset_sharded_param FSDPModule.unshard",
        remove_when="no override needs it, and torch recovers from a failed pass unasked",
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "fsdp2_entry",
        '"FSDP state has already been lazily initialized", "requires a single root module"',
        "fsdp2.forward:install",
        wraps="FSDPState._lazy_init FSDPState._root_pre_forward "
        "FSDPState._register_pre_backward_hook FSDPState._root_post_backward_final_callback "
        "FSDPState._register_root_post_backward_final_callback "
        "FSDPParamGroup._prefetch_unshard FSDPParamGroup.pre_forward "
        "FSDPModule._apply FSDPState._reset_iter_state† "
        "FSDPState._validate_finalize_backward† FSDPModule.set_manual_backward_finalization†",
        remove_when="torch lets any part run first, grouped or not, with no refusal",
        needs=("fsdp2_structure",),
        native_marker=f"{_FSDP2_STATE}._adopt",
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "fsdp2_foreach",
        'on a GPU, a step of a hand-wrapped model raises "mixed torch.Tensor and DTensor"',
        "fsdp2.foreach:install",
        wraps="Optimizer._group_tensors_by_device_and_dtype",
        remove_when="torch groups tensors by type too",
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "forward_methods",
        "register_fsdp_forward_method does nothing on FSDP1",
        "features.methods:install_registration",
        wraps="fsdp.register_fsdp_forward_method†",
        remove_when="FSDP1 is gone",
        needs=("fsdp1_entry or fsdp2_entry",),
        native_marker=f"{_FSDP1_UNIT}._register_forward_method",
    ),
    Override(
        "generate",
        'generate() raises "\'weight\' must be 2-D" or "mixed torch.Tensor and DTensor"',
        "features.generate:install",
        wraps="",
        remove_when="the libraries that define generate() register it",
        upstream=f"{_PYTORCH}/124019",
        needs=("fsdp1_entry or fsdp2_entry",),
    ),
    Override(
        "calls",
        "calling an embedding, a head or a backbone raises those errors too",
        "features.calls:install",
        wraps="Module.compile Module.__setstate__",
        remove_when="FSDP gathers for any module that it has sharded",
        upstream=f"{_PYTORCH}/124019",
        needs=("fsdp1_entry or fsdp2_entry",),
    ),
    Override(
        "compiled_calls",
        "so does calling torch.compile's wrapper around such a module",
        "features.calls:install_for_dynamo",
        wraps="OptimizedModule.__init__",
        remove_when="calls is removed",
        trigger="torch._dynamo.eval_frame",
        needs=("calls",),
    ),
    Override(
        "hooked_activations",
        'a loss on what a forward hook kept raises "setStorage: ... out of bounds"',
        "features.hooked_activations:install",
        wraps="Module.register_forward_hook Module.register_forward_pre_hook",
        remove_when="FSDP all-gathers for any backward that needs a weight",
        upstream=f"{_PYTORCH}/173709",
        needs=("calls",),
    ),
    Override(
        "double_backward",
        "so does a backward through a gradient, as for a gradient penalty",
        "features.double_backward:install",
        wraps="autograd._engine_run_backward† autograd.grad†",
        remove_when="FSDP all-gathers for any backward that needs a weight",
        needs=("fsdp1_entry or fsdp2_entry",),
    ),
    Override(
        "fsdp1_layer_summon",
        "summon_full_params(layer) shows shards unless the layer is a unit",
        "fsdp1.layer_summon:install",
        wraps="_unshard_param_utils._unshard_params",
        remove_when="FSDP1 is gone",
        needs=("calls", "fsdp1_summon"),
    ),
    Override(
        "fsdp2_weight_error",
        '"got mixed torch.Tensor and DTensor" names neither the weight nor a remedy',
        installer="",
        wraps="",
        remove_when="no released program may name it",
        retired="it only added a hint to that message; docs/errors.md has the remedy",
    ),
    Override(
        "fsdp1_rank_check",
        "ranks that disagree about their next FSDP1 collective hang, or mix weights",
        "fsdp1.rank_check:install",
        wraps="_runtime_utils._reduce_grad _runtime_utils._reduce_grad_no_shard",
        remove_when="FSDP1 is gone",
        needs=("fsdp1_structure",),
        only_with=CHECK_RANKS,
    ),
    Override(
        "fsdp2_rank_check",
        "ranks that disagree about their next FSDP2 collective hang, or mix weights",
        "fsdp2.rank_check:install",
        wraps="_fsdp_param_group.foreach_all_gather _fsdp_param_group.foreach_reduce",
        remove_when="torch has such a mode",
        needs=("fsdp2_structure",),
        exists_if=f"{FSDP}.fully_shard",
        only_with=CHECK_RANKS,
    ),
    Override(
        "stale_weights",
        "after a forward with no backward, edits of the root's weights are silently lost",
        "features.watch.hooks:install",
        wraps="Optimizer.add_param_group Module.zero_grad Parameter.__new__ Parameter.data "
        "DTensor.data† overrides._get_overloaded_args†",
        remove_when="torch notices that a gathered copy is out of date",
        needs=("fsdp1_entry or fsdp2_entry",),
    ),
    Override(
        "clip_grad_norm",
        "torch's clip_grad_norm_ clips each rank's FSDP1 shards by their own norm, silently",
        "features.clipping:install",
        wraps="clip_grad.clip_grad_norm_",
        remove_when="FSDP1 is gone, and torch clips DTensors and plain tensors together",
        needs=("fsdp1_structure or fsdp2_structure",),
    ),
    Override(
        "deepcopy",
        'copy.deepcopy raises "cannot pickle" or "is a view and its base" on FSDP1',
        "features.deepcopy.dispatch:install",
        wraps="",
        remove_when="torch can copy a sharded model",
        needs=("fsdp1_entry or fsdp2_entry",),
    ),
    Override(
        "fsdp2_deepcopy",
        '"FSDP does not support deepcopy"',
        "fsdp2.deepcopy:install",
        wraps="FSDPModule.__init_subclass__",
        remove_when="deepcopy is removed",
        needs=("deepcopy", "fsdp2_entry"),
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "fsdp2_whole_checkpoints",
        'loading an ordinary checkpoint raises "got mixed torch.Tensor and DTensor"',
        "fsdp2.whole_checkpoints:install",
        wraps="Module._load_from_state_dict",
        remove_when="torch's load_state_dict distributes plain tensors",
        upstream=f"{_PYTORCH}/136336",
        needs=("fsdp2_structure",),
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "mistakes",
        "seven common mistakes train to wrong values without a word; this warns of them",
        "features.mistakes.schedule:install",
        wraps="",
        remove_when="torch warns of them",
        needs=("fsdp1_entry or fsdp2_entry",),
    ),
    Override(
        "transformers",
        "save_pretrained raises on FSDP2, and writes one rank's flat shards on FSDP1",
        "integrations.transformers:install",
        wraps="PreTrainedModel.save_pretrained",
        remove_when="transformers gathers the weights that it saves",
        trigger="transformers.modeling_utils",
        needs=("fsdp1_entry or fsdp2_entry",),
    ),
    Override(
        "peft",
        "merge_adapter() corrupts an FSDP1 model, silently",
        "integrations.peft:install",
        wraps="BaseTuner.merge_adapter BaseTuner.unmerge_adapter "
        "BaseTuner._unload_and_optionally_merge",
        remove_when="PEFT gathers the weights that it merges",
        trigger="peft.tuners.tuners_utils",
        needs=("fsdp1_structure or fsdp2_structure",),
    ),
    _lightning("lightning.fabric", "install_fabric", _FABRIC),
    _lightning("lightning.pytorch", "install_trainer", _TRAINER),
    _lightning("lightning_fabric", "install_fabric", _FABRIC),
    _lightning("pytorch_lightning", "install_trainer", _TRAINER),
    _lightning("lightning.fabric.mp", "install_parallel_fabric", _PARALLEL_FABRIC),
    _lightning("lightning.pytorch.mp", "install_parallel_trainer", _PARALLEL_TRAINER),
    _lightning("lightning_fabric.mp", "install_parallel_fabric", _PARALLEL_FABRIC),
    _lightning("pytorch_lightning.mp", "install_parallel_trainer", _PARALLEL_TRAINER),
)
