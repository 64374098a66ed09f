"""Checking and splitting data before it is trained on. Importing this does not import torch."""
