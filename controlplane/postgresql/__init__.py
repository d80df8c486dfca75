"""A database back end. Django looks for its class in the module `base`."""
