"""Reports for people to read: evaluation pages, comparisons, sweeps and data checks."""
