"""Whether a model treats the rows of a batch apart, so that requests may share a run."""
