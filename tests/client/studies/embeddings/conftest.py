"""The tiny sentence models of the worker's tests."""

from tests.worker.jobs.sentences.conftest import autoencoder, corpus, encoder

__all__ = ["autoencoder", "corpus", "encoder"]
