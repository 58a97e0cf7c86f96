"""What runs inside one task: arrays in, arrays out, and no knowledge of Ray."""
