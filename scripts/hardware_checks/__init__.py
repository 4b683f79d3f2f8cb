"""The code of `scripts/hardware`. `checks.py` lists what it checks."""
