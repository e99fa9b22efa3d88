"""Long searches for faults. The suite runs each briefly; CONTRIBUTING.md has the commands."""
