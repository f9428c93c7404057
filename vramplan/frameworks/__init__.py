"""One folder for each tool that vramplan plans for. `core.framework` says what is in it."""
