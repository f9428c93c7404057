"""The checks that need a GPU, on random weights of real shapes, so that they need no network."""
