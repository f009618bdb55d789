"""The magics, and the recording of an IPython shell."""
