"""What a save and a load share: worker threads, their budget, and finding metadata."""
