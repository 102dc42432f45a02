"""transformers' decoder families in the terms of ours. Nothing here imports transformers until it is called."""
