//! JAX.
