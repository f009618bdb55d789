"""Chrome trace JSON: the syntax that Kineto traces and the Perfetto export share."""
