"""The protocols of `backend.protocol` on TensorFlow, one module for each."""
