"""What belongs to no layer."""
