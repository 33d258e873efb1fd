"""`kernels` and `fusion`: listing kernels, on this device or for a chip that is not here."""
