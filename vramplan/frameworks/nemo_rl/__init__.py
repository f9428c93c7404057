"""NeMo RL: its DTensor back end, with a colocated vLLM for GRPO."""
