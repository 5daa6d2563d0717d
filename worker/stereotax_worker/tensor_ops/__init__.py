"""Array, random-number and host-device utilities that know nothing of models."""
