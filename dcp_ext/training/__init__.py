"""The training loop: its state, a run's checkpoints, and use from other frameworks."""
