"""Tables, slots, placements and layout files. Pure: no I/O."""
