"""From Messages to a Batch, its faults and its progress. It does not know who polls or who writes."""
