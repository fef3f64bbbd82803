//! GNMT translation.
