"""The part of the strategy that makes a resumed run continue as if it had never stopped."""

from lightning_wse.plugin._ranks import Ranks


class ExactResume(Ranks):
    pass
