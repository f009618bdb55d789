"""The plain record that crosses between layers: its schema, stacks and file format."""
