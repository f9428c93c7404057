"""What trainers built on transformers share: TRL and NeMo RL. It is no framework itself."""
