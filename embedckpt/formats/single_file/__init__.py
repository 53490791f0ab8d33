"""What npz, HDF5 and safetensors share."""
