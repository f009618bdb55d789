"""From native records to rows of the schema. Vectorised, and in need of no GPU."""
