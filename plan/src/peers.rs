//! Seeing that this instance is one of several that something else has started.
