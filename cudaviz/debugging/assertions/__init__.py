"""Device assertions: from a failing thread to a row, and to an error in the right place."""
