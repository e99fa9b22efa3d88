"""Records what a save or a load did: reports, log lines and progress."""
