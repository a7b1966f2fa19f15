"""Print what the overrides replace outside torch.distributed. Run it in a fresh interpreter."""

import copy
import gc
import inspect
import json
import sys
import warnings

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from same_as_stock.sides import let_fsdp2_train_on_cpu

# What Python and torch update as any program runs. The last counts the hooks that were registered.
BOOKKEEPING = ("__warningregistry__", "__slotnames__", "next_id")


def snapshot():
    """Map dotted names to objects. A function counts as its code and its closure too."""
    owners = {
        name: module
        for name, module in list(sys.modules.items())
        if name.split(".")[0] in ("torch", "copy", "copyreg", "pickle", "builtins")
        and not name.startswith("torch.distributed")
        and inspect.ismodule(module)
    }
    for module in list(owners.values()):
        for cls in vars(module).values():
            if issubclass(type(cls), type) and not str(cls.__module__).startswith("torch.dist"):
                owners[f"{cls.__module__}.{cls.__qualname__}"] = cls
    found = {
        f"{prefix}.{name}": [value]
        for prefix, owner in owners.items()
        for name, value in vars(owner).items()
        if not inspect.ismodule(value) and name not in BOOKKEEPING
    }
    for parts in found.values():
        if type(parts[0]) is type(snapshot):
            parts += [parts[0].__code__, *map(contents, parts[0].__closure__ or ())]
    for cls, copier in copy._deepcopy_dispatch.items():
        found[f"copy._deepcopy_dispatch[{cls.__name__}]"] = [copier]
    return owners.keys(), found


def contents(cell):
    try:
        return cell.cell_contents if callable(cell.cell_contents) else None
    except ValueError:  # it is empty
        return None


def replaced(before, after):
    (owners, old), (_, new) = before, after
    names = {name for name in new if name.rpartition(".")[0] in owners or "[" in name} | set(old)
    ids = [{name: list(map(id, parts)) for name, parts in each.items()} for each in (old, new)]
    return sorted(name for name in names if ids[0].get(name) != ids[1].get(name))


class Boxing(nn.Linear):
    def forward(self, x):
        self.box = type("Box", (), {})()
        self.box.value = super().forward(x)
        return self.box.value, vars(self).pop("box")


def shard_and_train():
    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    wrappers = [lambda module: fsdp.FullyShardedDataParallel(module, **options)]
    if hasattr(fsdp, "fully_shard"):
        wrappers.append(lambda module: fsdp.fully_shard(module, mesh=init_device_mesh("cpu", (1,))))
    models = [wrap(nn.Sequential(wrap(nn.Linear(2, 2)), Boxing(2, 2))) for wrap in wrappers]
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(torch.ones(2))[0].sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        with torch.no_grad():
            model(torch.ones(2))
    return models


def note_heap_scans(scans):
    for name in ("get_objects", "get_referents", "get_referrers"):

        def spy(*args, name=name, original=getattr(gc, name)):  # noqa: B008
            scans.append(name)
            return original(*args)

        setattr(gc, name, spy)


def main():
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    let_fsdp2_train_on_cpu()
    shard_and_train()  # what torch itself sets on first use is not ours
    before, scans = snapshot(), []
    note_heap_scans(scans)
    import torch_overrides

    report = {"import": replaced(before, snapshot())}
    models = shard_and_train()
    copy.deepcopy(models)
    report["use"] = replaced(before, snapshot())
    torch_overrides.revert()
    print(json.dumps({**report, "revert": replaced(before, snapshot()), "scans": scans}))


if __name__ == "__main__":
    main()
