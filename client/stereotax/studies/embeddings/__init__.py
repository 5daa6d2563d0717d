"""Studies of sentence embeddings."""
