"""`save_full` and `load_full`: between sharded state and one ordinary file."""
