"""`SceneWords`, and the detectors, segmenters and columns that it gets its findings from."""
