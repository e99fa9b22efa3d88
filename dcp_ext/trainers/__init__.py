"""`attach`: the trainers of Hugging Face and Lightning, saving through a `Checkpointer`."""
