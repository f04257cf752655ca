//! Supervises a job on any runner: check-in, output, stopping, restarts and the report.
