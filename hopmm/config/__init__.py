"""Finding, reading and checking configs."""
