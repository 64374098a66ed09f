"""The paper's Affinity, Semantic and Question hints, and the base classes of any other."""
