"""What a save or load did: reports, log records and progress. Nothing here sees a tensor."""
