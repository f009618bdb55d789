"""The plain record that crosses between layers: its schema, pools, stacks and lines."""
