"""Physics that names no framework: weights, layers, heads, sharding, an engine, and time."""
