//! Tools for testing an application, or this crate, against real failures.
