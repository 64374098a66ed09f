"""What a training run saves and loads."""
