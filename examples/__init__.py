"""Programs that use only the public names of autopar. A package, so that the tests can import them."""
