//! Inference services described in YAML.
