"""Looks inside a model: what it attends to, and how much memory it needs."""
