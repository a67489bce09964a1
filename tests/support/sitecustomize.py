"""Python imports this in each process that a test starts, since the launcher puts this folder on its path."""

import gc

gc.set_threshold(100_000)  # else the collector takes a fifth of the time that importing torch and transformers does
