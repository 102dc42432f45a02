"""The wafer-scale systems that a run can model. No public names."""
