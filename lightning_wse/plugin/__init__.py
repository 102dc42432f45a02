"""The Lightning plugin. Its public names are exported by ``lightning_wse``."""
