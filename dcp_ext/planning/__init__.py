"""Who writes and who reads what. Nothing here does I/O."""
