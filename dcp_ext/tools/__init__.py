"""What the commands do. `cli` says how they look."""
