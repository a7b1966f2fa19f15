"""The patch set on one screen: each override, in the order in which they apply."""

from __future__ import annotations

from dataclasses import dataclass

from .settings import CHECK_RANKS

OLDEST_TORCH = (2, 2)
NEWEST_TESTED_TORCH = (2, 16)

FSDP = "torch.distributed.fsdp"
FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")
TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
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
    triggers: tuple[str, ...] = (FSDP,)
    """The override applies once one of these modules has been imported, and anew for each other."""
    needs: tuple[str, ...] = ()
    """The overrides that must be working. An entry "a or b" is met by either."""
    exists_if: str | None = None
    """A name that torch lacks if it is too old to have the feature at all."""
    only_with: str | None = None
    """An environment variable that must be switched on."""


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
        "_runtime_utils._pre_forward "
        "_runtime_utils.register_multi_grad_hook",
        remove_when="torch ends a backward that entered below the root",
        needs=("fsdp1_structure",),
    ),
    Override(
        "fsdp1_root",
        '"Non-root FSDP instance\'s `_is_root` should not have been set yet"',
        "fsdp1.root:install",
        wraps="_runtime_utils._lazy_init "
        "FlatParamHandle.init_flat_param_attributes FullyShardedDataParallel.no_sync "
        "FullyShardedDataParallel.clip_grad_norm_ FullyShardedDataParallel.register_comm_hook "
        "FullyShardedDataParallel.check_is_root FullyShardedDataParallel.fsdp_modules "
        "_unshard_param_utils._get_fsdp_root_states_with_modules†",
        remove_when="FSDP1 is gone",
        upstream=f"{_PYTORCH}/113496",
        needs=("fsdp1_entry",),  # a nested unit that cannot be an entry unit would train wrongly
    ),
    Override(
        "fsdp1_summon",
        "inference inside summon_full_params scrambles the weights",
        "fsdp1.summon:install",
        wraps="",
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
        "fsdp1.part_state:install_dcp",
        wraps="state_dict._load_model_state_dict state_dict._verify_state_dict†",
        remove_when="fsdp1_part_state is removed",
        triggers=("torch.distributed.checkpoint.state_dict",),
        needs=("fsdp1_part_state",),
    ),
    Override(
        "fsdp1_optim_state",
        "a step fails after loading sharded optimizer state for parameters outside every unit",
        "fsdp1.part_state:install_optim_state",
        wraps="_optim_utils._flatten_optim_state_dict",
        remove_when="torch gathers that state itself",
    ),
    Override(
        "fsdp1_assignment",
        "`p.data = new` on a flat parameter is silently undone by the next forward",
        "fsdp1.collectives:install_assignment",
        wraps="FlatParamHandle._writeback_tensor",
        remove_when="FSDP1 is gone",
        needs=("fsdp1_structure",),
    ),
    Override(
        "fsdp2_structure",
        "after a forward or backward that raised, FSDP2 trains to wrong values",
        "fsdp2.root:install",
        wraps="FSDPState.init _fsdp_init._get_managed_states FSDPParamGroup.__init__ "
        "FSDPParam.reset_sharded_param FSDPModule.unshard FSDPModule.__init_subclass__",
        remove_when="no override needs it, and torch recovers from a failed pass unasked",
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "fsdp2_entry",
        '"FSDP state has already been lazily initialized", "requires a single root module"',
        "fsdp2.passes:install",
        wraps="FSDPState._lazy_init FSDPState._root_pre_forward "
        "FSDPState._register_pre_backward_hook FSDPState._root_post_backward_final_callback "
        "FSDPState._register_root_post_backward_final_callback "
        "FSDPParamGroup._prefetch_unshard FSDPParamGroup.pre_forward "
        "FSDPParamGroup.post_backward FSDPModule._apply FSDPState._reset_iter_state† "
        "FSDPState._validate_finalize_backward† FSDPModule.set_manual_backward_finalization†",
        remove_when="torch lets any part run first, grouped or not, with no refusal",
        needs=("fsdp2_structure",),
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
        "stale_weights",
        "after a forward with no backward, edits of the root's weights are silently lost",
        "features.kept:install",
        wraps="Optimizer.add_param_group FullyShardedDataParallel.zero_grad FSDPModule.zero_grad† "
        "Parameter.data DTensor.data†",
        remove_when="torch notices that a gathered copy is out of date",
        needs=("fsdp1_entry or fsdp2_entry",),
    ),
    Override(
        "fsdp2_dcp",
        "get_optimizer_state_dict raises KeyError after a validation",
        "fsdp2.checkpoints:install_dcp",
        wraps="state_dict._verify_options",
        remove_when="torch.distributed.checkpoint reshards first",
        triggers=("torch.distributed.checkpoint.state_dict",),
        needs=("fsdp2_structure",),
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "forward_methods",
        "register_fsdp_forward_method does nothing on FSDP1",
        "features.calls:install_registration",
        wraps="fsdp.register_fsdp_forward_method†",
        remove_when="FSDP1 is gone",
        needs=("stale_weights",),  # a call may leave a unit kept where stock torch would raise
    ),
    Override(
        "calls",
        'calling a layer raises "\'weight\' must be 2-D" or "mixed torch.Tensor and DTensor"',
        "features.calls:install",
        wraps="",
        remove_when="FSDP gathers for any module that it has sharded",
        upstream=f"{_PYTORCH}/124019",
        needs=("stale_weights",),
    ),
    Override(
        "generate",
        "so does generate(), which may also read a weight as an attribute",
        "features.generate:install",
        wraps="",
        remove_when="the libraries that define generate() register it",
        upstream=f"{_PYTORCH}/124019",
        needs=("calls",),
    ),
    Override(
        "fsdp1_layer_summon",
        "summon_full_params(layer) shows shards unless the layer is a unit",
        "fsdp1.summon:install_for_layers",
        wraps="_unshard_param_utils._unshard_params",
        remove_when="FSDP1 is gone",
        needs=("calls", "fsdp1_summon"),
    ),
    Override(
        "fsdp1_rank_check",
        "ranks that disagree about their next FSDP1 collective hang, or mix weights",
        "fsdp1.collectives:install_rank_check",
        wraps="_runtime_utils._reduce_grad _runtime_utils._reduce_grad_no_shard",
        remove_when="FSDP1 is gone",
        needs=("fsdp1_structure",),
        only_with=CHECK_RANKS,
    ),
    Override(
        "fsdp2_rank_check",
        "ranks that disagree about their next FSDP2 collective hang, or mix weights",
        "fsdp2.collectives:install",
        wraps="_fsdp_param_group.foreach_all_gather _fsdp_param_group.foreach_reduce",
        remove_when="torch has such a mode",
        needs=("fsdp2_structure",),
        exists_if=f"{FSDP}.fully_shard",
        only_with=CHECK_RANKS,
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
        "features.deepcopy:install",
        wraps="",
        remove_when="torch can copy a sharded model",
        needs=("stale_weights",),  # a copy is there to be edited
    ),
    Override(
        "fsdp2_deepcopy",
        '"FSDP does not support deepcopy"',
        "fsdp2.unit_copy:install",
        wraps="",
        remove_when="deepcopy is removed",
        needs=("deepcopy", "fsdp2_entry", "fsdp2_foreach"),
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "fsdp2_whole_checkpoints",
        'loading an ordinary checkpoint raises "got mixed torch.Tensor and DTensor"',
        "fsdp2.checkpoints:install",
        wraps="",
        remove_when="torch's load_state_dict distributes plain tensors",
        upstream=f"{_PYTORCH}/136336",
        needs=("fsdp2_structure",),
        exists_if=f"{FSDP}.fully_shard",
    ),
    Override(
        "transformers",
        "save_pretrained raises on FSDP2, and writes one rank's flat shards on FSDP1",
        "integrations.transformers:install",
        wraps="PreTrainedModel.save_pretrained",
        remove_when="transformers gathers the weights that it saves",
        triggers=("transformers.modeling_utils",),
        needs=("fsdp1_entry or fsdp2_entry",),
    ),
    Override(
        "peft",
        "merge_adapter() corrupts an FSDP1 model, silently",
        "integrations.peft:install",
        wraps="BaseTuner.merge_adapter BaseTuner.unmerge_adapter "
        "BaseTuner._unload_and_optionally_merge",
        remove_when="PEFT gathers the weights that it merges",
        triggers=("peft.tuners.tuners_utils",),
        needs=("fsdp1_entry or fsdp2_entry",),
    ),
    Override(
        "lightning",
        "parameters outside the units of a hand-wrapped model drift apart between ranks",
        "integrations.lightning:install",
        wraps="FSDPStrategy.setup_module† FSDPStrategy.clip_gradients_norm† "
        "FSDPStrategy._setup_model† FSDPPrecision.clip_grad_by_norm† "
        "ModelParallelStrategy.setup_module† ModelParallelStrategy.setup† "
        "_FSDPBackwardSyncControl.no_backward_sync† _ParallelBackwardSyncControl.no_backward_sync†",
        remove_when="Lightning synchronises such parameters",
        triggers=tuple(
            f"{package}.strategies.{strategy}"
            for package in (*FABRIC_PACKAGES, *TRAINER_PACKAGES)
            for strategy in ("fsdp", "model_parallel")
        ),
        needs=("fsdp1_root or fsdp2_entry",),
    ),
    Override(
        "dynamo",
        "torch.compile would trace our wrappers, where it skips FSDP's own code",
        "integrations.dynamo:install",
        wraps="",
        remove_when="no other override is left",
        triggers=("torch._dynamo",),
    ),
)
