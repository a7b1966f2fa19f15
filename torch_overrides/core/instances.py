"""Find the instances of a class among all objects of the process."""

from __future__ import annotations

import gc
import itertools
import operator
from functools import partial
from typing import Any

import torch.distributed as dist


def existing_instances(cls: type, older: object = None) -> list[Any]:
    """Find all instances of ``cls``, such as units built before the overrides applied.

    ``older`` is an object that was made at about the time of those wanted, or before.
    """
    if not dist.is_initialized():  # then there are none, and the search is not free
        return []
    # gc.freeze() hides the objects that existed when it was called. If an object that is older than
    # the wanted ones is visible, they are too, and there is no need to unfreeze.
    older = cls if older is None else older
    if not gc.get_freeze_count() or id(older) in map(id, _visible_instances(type(older))):
        return _visible_instances(cls)
    gc.unfreeze()
    found = _visible_instances(cls)
    gc.freeze()
    return found


def _visible_instances(cls: type) -> list[Any]:
    """Filter ``gc.get_objects()`` without letting another thread run meanwhile.

    That list includes any tuple that another thread is still building, and Python raises
    SystemError in that thread if it finds a second reference to the tuple. Python switches threads
    only between bytecodes, so one call of builtins alone fills, filters and empties the list.
    """
    objects: list[Any] = []
    found: list[Any] = []
    all_objects = itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))
    # isinstance() would run the Python code of a proxy's __class__, or of an abstract class.
    are_instances = map(partial(type.__subclasscheck__, cls), map(type, objects))
    steps = [
        partial(objects.extend, all_objects),
        partial(found.extend, itertools.compress(objects, are_instances)),
        objects.clear,
    ]
    list(map(operator.methodcaller("__call__"), steps))
    return found
