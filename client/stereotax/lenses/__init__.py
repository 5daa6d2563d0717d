"""The client's side of lenses: the `Lens` handle, file formats, merging and controls."""
