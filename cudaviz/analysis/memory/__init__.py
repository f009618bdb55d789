"""Where memory went: lifetimes, segments, growth and refused requests."""
