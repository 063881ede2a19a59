"""`triton-ssd doctor`: whether this installation is right, and what to do if not. `examination` has the steps."""
