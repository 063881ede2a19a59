"""What every engine must do, through `interface.py` alone. The tests and `triton-ssd doctor` both run these checks."""
