class MemoryXError(RuntimeError):
    """MemoryX cannot hold or reach the training state: too little memory or disk, or an unusable folder."""
