"""Checking, converting and splitting files of questions. Importing this does not import torch."""
