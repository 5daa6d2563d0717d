"""The client against a real service, which the tests of this package share."""
