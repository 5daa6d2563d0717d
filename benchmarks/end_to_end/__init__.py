"""Times every edit, measure and study from the spec to the DataFrames."""
