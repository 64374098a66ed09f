"""What the command line does, for use from Python."""
