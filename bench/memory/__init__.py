"""How gpu_memory.py makes its estimate, and the scripts that tabulate and check it."""
