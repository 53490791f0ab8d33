"""Before JAX is imported: the CPU only, so that nothing looks for a TPU, as enough devices for every fixture."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
