"""Long searches for faults. The suite runs each briefly; docs/guarantees.md has the commands."""
