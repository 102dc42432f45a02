"""The hooks that a plain Lightning Trainer could not call as they are written."""

import inspect
from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_wse.callbacks._base import COLLIDING, Callback
from lightning_wse.callbacks._flags import MICRO_BATCH_SIZE, UNSET, flag
from lightning_wse.callbacks._plain_view import PlainView

# With manual optimization these moments lie inside the user's own `training_step`.
_AUTOMATIC_ONLY = (
    "on_after_forward",
    "on_before_optimizer_zero_grad",
    "on_after_optimizer_zero_grad",
    "on_before_scheduler_step",
    "on_after_scheduler_step",
)


def overrides(callback: object, hook: str) -> bool:
    return getattr(type(callback), hook, None) not in (None, getattr(Callback, hook))


def check_hooks(view: PlainView) -> None:
    listed = view.listed
    manual = view.lightning.state.fn == "fit" and not view.model.automatic_optimization
    for callback in (*view.hooked_loggers, *listed, *view.registered):
        name = type(callback).__name__
        if sum(each is callback for each in listed) > 1:
            raise MisconfigurationException(f"One {name} object is in the Trainer's callbacks twice. List it once.")
        if manual and (hooks := [hook for hook in _AUTOMATIC_ONLY if overrides(callback, hook)]):
            raise MisconfigurationException(
                f"{name} defines {' and '.join(hooks)}, which cannot be called under manual optimization, where that "
                "moment lies inside `training_step`. Use automatic optimization, or another hook such as "
                "on_before_backward or on_after_optimizer_step."
            )
        for hook in sorted(COLLIDING):
            if overrides(callback, hook):
                _check_arguments(callback, hook)


def splits_batches(view: PlainView) -> bool:
    training, validation = (flag(view.all_callbacks, MICRO_BATCH_SIZE, each) for each in ("fit", "validate"))
    if training not in (None, UNSET) and view.lightning.state.fn == "fit" and not view.model.automatic_optimization:
        raise MisconfigurationException(
            "micro_batch_size cannot split a training_step that steps its own optimizers. Use automatic optimization, "
            "or give the size in ScopedValidateFlags only."
        )
    return any(each not in (None, UNSET) for each in (training, validation))


def _check_arguments(callback: Any, hook: str) -> None:
    expected = list(inspect.signature(getattr(Callback, hook)).parameters)[1:]
    signature = inspect.signature(inspect.getattr_static(type(callback), hook).__get__(callback))
    try:
        signature.bind(*expected)
    except TypeError:
        raise MisconfigurationException(
            f"{type(callback).__name__}.{hook} takes ({', '.join(signature.parameters)}), but Model Zoo's hook is "
            f"called with ({', '.join(expected)}). For Lightning's arguments, subclass lightning.Callback instead."
        ) from None
