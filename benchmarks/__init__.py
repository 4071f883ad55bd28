"""The benchmarks behind every figure in docs/benchmarks.md. Run them from the checkout, with `python -m`."""
