"""Update maths, CSR decoding and gradient sums: NumPy in, NumPy out."""
