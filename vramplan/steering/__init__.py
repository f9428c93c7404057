"""What runs inside the user's own training process.

That may be another interpreter, without vramplan. So this package imports only itself, by relative
names, the standard library, and what the script has imported already.
"""
