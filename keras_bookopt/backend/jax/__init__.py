"""The protocols of `backend.protocol` on JAX, one module for each."""
