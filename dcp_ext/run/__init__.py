"""`Checkpointer`: a run's directory, its steps and their retention."""
