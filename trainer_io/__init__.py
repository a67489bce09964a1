"""What touches the disk, a job a file. Nothing here takes a gradient, or knows a trainer."""

FORMAT = 4  # of run.json, checkpoints, caches and exports
