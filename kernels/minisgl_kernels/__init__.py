"""minisgl's kernels. `name.py` defines each one in plain PyTorch; `name_triton.py` is its GPU twin."""
