"""What trainers built on transformers share. It is no framework itself."""
