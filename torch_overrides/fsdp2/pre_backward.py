"""FSDP2's side of core/backward.py."""

from __future__ import annotations

import contextlib

from ..core.backward import Backward
from ..core.module_hooks import do_nothing
from ..patching.patcher import lend
from .groups import FORWARD, IDLE, PRE_BACKWARD, State, groups_of


class Fsdp2Backward(Backward):
    def __init__(self, state: State) -> None:
        self._state = state
        self._kept: contextlib.ExitStack | None = None

    def has_weights(self) -> bool:
        return all(group.is_unsharded for group in groups_of(self._state))

    def prepare(self) -> None:
        # A second call could repeat an explicit prefetch of a unit that has finished since.
        if any(group._training_state is not PRE_BACKWARD for group in groups_of(self._state)):
            self._state._pre_backward(None)

    def keep_unsharded(self) -> None:
        self.prepare()
        if self._kept is None:
            self._kept = contextlib.ExitStack()
            for group in groups_of(self._state):
                why = "the backward may come back to this unit, through none of its outputs"
                self._kept.enter_context(lend(group, why=why, post_backward=do_nothing))

    def stop_keeping(self) -> None:
        """Call at the end of a backward, before torch reduces what is left."""
        if self._kept is not None:
            self._kept.close()
            self._kept = None

    def return_to_forward(self, backward_follows: bool) -> None:
        self.stop_keeping()
        self._state._training_state = IDLE
        for group in groups_of(self._state):
            if group.is_unsharded:
                group._training_state = FORWARD
                group.reshard()  # if reshard_after_forward says so
            group._training_state = IDLE
