"""The part of the strategy that fits Lightning's other features to streaming, or refuses them."""

from lightning_wse.plugin._ranks import Ranks


class Support(Ranks):
    pass
