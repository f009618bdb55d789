"""Magics, the command line and plugins: thin doors to the layers below."""
