"""The writer, the reader and the machinery that moves their bytes."""
