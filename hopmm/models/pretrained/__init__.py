"""Finds and loads pretrained weights: from the Hub, a folder or an OpenMMLab file."""
