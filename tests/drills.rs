//! Drills, as an admin runs them.
