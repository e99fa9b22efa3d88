"""The parts of `save_full` and `load_full`: between the ranks' shards and rank 0's tensors."""
