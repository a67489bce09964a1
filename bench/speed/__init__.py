"""The jobs that compare.py times, and how it times them."""
