"""The paper's experiments, and pruning. Nothing else in the package depends on these."""
