"""What the sampler and the iterable dataset share: seeds, and the rules for resuming."""

import random
import warnings
from collections.abc import Mapping
from typing import Any

State = dict[str, Any]
"""Plain values only, so that JSON and `torch.load(weights_only=True)` can hold it."""


def seeded(*parts: object) -> random.Random:
    """A generator that is the same in every process.

    With `seed + epoch`, seed 1 in epoch 0 would repeat seed 0 in epoch 1. This does not.
    """
    return random.Random(" ".join(map(str, parts)))


def check_state(owner: str, state: Mapping[str, Any], current: State) -> None:
    """Refuse a state under which other samples would come in another order."""
    if not isinstance(state, Mapping) or state.keys() != current.keys():
        raise ValueError(f"this is not the state of a {owner}")
    for name, value in current["layout"].items():
        if (saved := state["layout"].get(name)) != value:
            raise ValueError(
                f"the {owner}'s state was saved with {name}={saved!r}, and now it is {value!r}. "
                "Samples would be skipped or repeated: restore that, or start the epoch afresh"
            )


def resumes(owner: str, state: State, epoch: int, finished: bool) -> bool:
    """Whether a loaded state applies to this epoch. If not, the one from `set_epoch` wins."""
    if state["epoch"] != epoch and not finished:
        warnings.warn(
            f"the {owner}'s state is from epoch {state['epoch']}, but set_epoch chose {epoch}, "
            "which starts from its beginning",
            stacklevel=3,
        )
    return bool(state["epoch"] == epoch)


def warn_of_repeat(owner: str) -> None:
    # The epoch is not advanced automatically: one extra pass on one rank, such as a validation,
    # would put the ranks out of step.
    warnings.warn(
        f"the {owner} repeats its order: call its set_epoch(epoch) before each epoch", stacklevel=3
    )
