"""Speed, memory and accuracy against peers. `python -m benchmarks --help` says how to run them."""
