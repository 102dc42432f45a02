"""Tells a mail service that a run has ended."""

import json
import os
import urllib.parse
import urllib.request
import warnings
from typing import Any

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._view import TrainerView

_VARIABLE = "CEREBRAS_NOTIFICATION_ENDPOINT"
_TIMEOUT_SECONDS = 10.0


class EmailNotification(Callback):
    """Posts the JSON `{mailto, subject, body}` when a fit ends, and when a fit or a validation fails.

    Args:
        mailto: One address or several.
        notification_endpoint: The URL to post to. By default, `CEREBRAS_NOTIFICATION_ENDPOINT` in the environment.
    """

    def __init__(self, mailto: str | list[str], notification_endpoint: str | None = None) -> None:
        addresses = mailto if isinstance(mailto, (list, tuple)) else [mailto]
        if not addresses or not all(isinstance(each, str) and each.strip() for each in addresses):
            raise ValueError(f"mailto must be an address or a list of addresses, not {mailto!r}.")
        endpoint = notification_endpoint or os.environ.get(_VARIABLE, "")
        url = urllib.parse.urlsplit(str(endpoint))
        if url.scheme not in ("http", "https") or not url.netloc:
            raise ValueError(f"notification_endpoint, or else {_VARIABLE}, must be an http or https URL: {endpoint!r}.")
        self.mailto = mailto
        self.notification_endpoint = endpoint
        self._fitting = False

    def on_enter_fit(
        self, trainer: TrainerView, stack: Any, train_dataloader: Any, val_dataloader: Any, loop: Any
    ) -> None:
        self._fitting = True
        stack.callback(setattr, self, "_fitting", False)

    def on_fit_end(self, trainer: TrainerView, loop: Any) -> None:
        self._post(trainer, "Training has finished")

    def on_fit_exception(self, trainer: TrainerView, exception: BaseException) -> None:
        self._post(trainer, "Training has failed", exception)

    def on_validate_exception(self, trainer: TrainerView, exception: BaseException) -> None:
        # A fit reports the same error next.
        if not self._fitting:
            self._post(trainer, "Validation has failed", exception)

    def _post(self, trainer: TrainerView, subject: str, error: BaseException | None = None) -> None:
        if not trainer._is_global_zero:
            return
        body = f"{subject} at step {trainer.global_step}, in {trainer.model_dir}."
        if error is not None:
            body += f"\n\n{type(error).__name__}: {error}"
        message = json.dumps({"mailto": self.mailto, "subject": subject, "body": body}).encode()
        try:
            request = urllib.request.Request(self.notification_endpoint, message, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS).close()
        except Exception as failure:
            warnings.warn(f"EmailNotification could not post {subject!r}: {failure}", stacklevel=2)
