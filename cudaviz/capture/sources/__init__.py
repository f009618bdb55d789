"""One source for each library that is recorded. None imports another."""
